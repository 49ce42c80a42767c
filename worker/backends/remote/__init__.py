"""Backends for model servers that are reached over HTTP."""
