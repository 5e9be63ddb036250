"""One module for each library. Each defines an `INTEGRATION`, and is found by being in this folder."""
