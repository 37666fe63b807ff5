"""Compiled kernels that give Pillow's and torchvision's pixels, and torch's random numbers, to the bit.

A job imports only `ops` and `library`. The other modules need Numba, and run once, in the process that compiles them.
"""
