"""Hand out jobs, and carry their events upstream."""
