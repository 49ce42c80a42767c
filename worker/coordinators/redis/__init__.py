"""A worker's side of the Redis queue."""
