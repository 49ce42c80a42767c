"""The Redis queue and reply log, for clients and workers alike. docs/guarantees.md has the layout."""
