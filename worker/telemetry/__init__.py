"""Logs, metrics and traces. Any part of the package may import these."""
