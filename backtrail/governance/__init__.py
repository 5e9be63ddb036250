"""What happens to evidence after it is stored: audits, checkpoints, retention, erasure and promotions."""
