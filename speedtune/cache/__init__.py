"""Converted copies: where they are kept, how they are written, and their budget."""
