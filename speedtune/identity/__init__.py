"""What makes two jobs the same job: the keys that results are stored under."""
