"""A request in, a stream of tokens out."""
