"""`speedtune run` and `enable` hook torch's own `DataLoader`s, and tune only what leaves their batches identical."""
