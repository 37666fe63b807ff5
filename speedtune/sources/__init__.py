"""Data sources, with a module for each kind of data. Folders and named datasets need no torch."""
