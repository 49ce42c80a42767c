"""Code that runs around a reply."""
