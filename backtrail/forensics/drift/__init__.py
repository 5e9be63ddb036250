"""What has changed in how agents behave: between releases, and over time within one."""
