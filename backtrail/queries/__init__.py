"""The questions that commands and pages ask about many runs, and the filters that pick those runs."""
