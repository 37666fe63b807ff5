"""`speedtune run` and `enable`: join torch's own `DataLoader`s, and tune what cannot change a byte of their batches."""
