"""What an operator runs: checks, provisioning, rebuilds, and the long-running services with their monitoring."""
