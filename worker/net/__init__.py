"""HTTP clients and servers, and server-sent events."""
