"""Make one batch on the fast path and hand it over. `speedtune run` and the loaders of `tune` share this."""
