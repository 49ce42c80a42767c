"""Plugins that are MCP servers."""
