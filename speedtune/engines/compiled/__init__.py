"""The engine that Numba compiles."""
