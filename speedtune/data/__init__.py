"""Sources (what the samples are) and the cache of converted copies. Folders and named datasets need no torch."""
