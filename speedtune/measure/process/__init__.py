"""The processes that trials run in."""
