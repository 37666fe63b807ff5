"""Compiled kernels that match their library's output byte for byte, and random draws that match torch's."""
