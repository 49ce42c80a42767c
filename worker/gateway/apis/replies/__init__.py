"""Our own API, for replies that outlive their connection."""
