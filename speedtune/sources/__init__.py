"""What the samples are, a file for each kind of data. Folders and named datasets need no torch."""
