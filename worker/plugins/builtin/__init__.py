"""Plugins that come with the worker. Like any other, each loads only when the operator names it."""
