"""The `backtrail` command. Only this package prints or exits."""
