"""Runs the tools that a model calls."""
