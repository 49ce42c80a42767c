"""Real processes, stand-in servers and small models, for tests and benchmarks alike."""
