"""The machine, its files and its processes, with no knowledge of data."""
