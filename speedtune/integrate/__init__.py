"""Tune the `DataLoader`s of a running job, on its own steps."""
