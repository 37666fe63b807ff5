"""The user's `Dataset` objects."""
