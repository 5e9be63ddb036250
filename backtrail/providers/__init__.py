"""One module for each model API. `reading` finds them, and is what other packages call."""
