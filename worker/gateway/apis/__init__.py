"""The HTTP APIs, a package for each."""
