"""Write and read copies: whole datasets that are converted to a loading library's format."""
