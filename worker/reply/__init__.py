"""One job in, its events out."""
