"""Kernels that give their library's bytes, and draws that take torch's own numbers."""
