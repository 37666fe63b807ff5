"""The loader that users hold, and how it is built."""
