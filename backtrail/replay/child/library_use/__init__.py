"""Traces what the user's code asks of libraries, so that a gate can compare that with the run's own source.

A replay stands in for servers, programs and the disk, and so hides much of what a library would do with them. Nobody can
list all that it hides. So the list is of what is known to be compared, and any other use must be as it was.
"""
