"""Whole datasets, converted for a loading library."""
