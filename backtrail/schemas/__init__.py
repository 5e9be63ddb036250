"""The stored formats: events, keys, findings, manifests and values. Pure."""
