"""What the integrations share: how files, pipes, connections and statements become calls."""
