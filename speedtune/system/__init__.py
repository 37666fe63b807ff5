"""Access to the machine, its files and its processes. Nothing here knows about datasets."""
