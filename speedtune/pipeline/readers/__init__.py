"""Readers of transform objects, a file for each library of them."""
