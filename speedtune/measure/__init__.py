"""The meter, training steps, and the processes that trials run in."""
