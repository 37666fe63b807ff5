"""The cache of converted copies: where they are stored, how they are written, and their disk budget."""
