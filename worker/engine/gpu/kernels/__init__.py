"""Triton kernels, each beside the function that launches it.

Triton compiles a kernel again for each new constant, and for each alignment of a pointer or an integer.
Compiling stalls every chat, so whatever changes from step to step is in the grid or in a tensor.
"""
