"""The loader that speedtune returns to users, and the code that builds it."""
