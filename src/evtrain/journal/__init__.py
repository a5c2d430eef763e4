"""A run's events on disk: writing them, reading them, and playing them again."""
