"""Bytes on the wire and on disk: events, payloads, bundles and signatures."""
