"""Loads a model, and chooses how to run it."""
