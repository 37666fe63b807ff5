"""What is done to a sample: the user's transform, read into ops."""
