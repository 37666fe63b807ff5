"""Make the library calls of one batch faster, with the same results. The user's own code is never touched."""
