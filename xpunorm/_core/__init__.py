"""A validated call as plain data, from its spec and layouts to the program that runs it."""
