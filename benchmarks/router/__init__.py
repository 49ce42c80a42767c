"""Our fleet beside smg, a router that stores nothing, in front of the same model servers."""
