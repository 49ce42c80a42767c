"""A chat inference worker whose replies outlive it."""
