"""Cache runs of statements in the user's code that hold only arithmetic and known pure calls, as if each were one call."""
