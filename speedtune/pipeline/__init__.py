"""Parse the user's transform into ops that can run on a whole batch."""
