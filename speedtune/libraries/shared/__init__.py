"""The formats, readers and worker pools that several libraries share."""
