"""What several libraries are built from."""
