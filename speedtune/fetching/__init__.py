"""Make a batch on the fast path and pass it to the training process, for `speedtune run` and `tune`'s loaders alike."""
