"""Python values to and from the encoding `value.v1`."""
