"""Speed up the library calls that make a batch, with identical results. The user's own code is never changed."""
