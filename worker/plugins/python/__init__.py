"""Plugins that are written in Python."""
