"""The user's code makes its own draws on images that only note what is done to them. The engine does that later."""
