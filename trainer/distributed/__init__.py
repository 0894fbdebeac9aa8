"""Process groups, collectives, launcher configuration and stop requests."""
