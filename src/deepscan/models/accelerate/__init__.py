"""Inference optimizations that need no compiler: fused kernels, reduced precision and threading."""
