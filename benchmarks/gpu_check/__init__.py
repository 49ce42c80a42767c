"""Checks the engine's two paths on your GPU, for results and for speed, and prints the flag to use."""
