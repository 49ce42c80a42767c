"""The Redis queue and reply log, for clients and workers alike. docs/redis.md has the layout."""
