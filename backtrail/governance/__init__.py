"""What happens to evidence after it is stored: audits, checkpoints, retention, erasure, releases and impact."""
