"""Measure loaders: the throughput meter, the training steps, and the processes that trials run in."""
