"""What a worker costs in front of a remote model."""
