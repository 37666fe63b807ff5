"""Pure regions: runs of the user's statements that hold only known pure work, each cached as one call."""
