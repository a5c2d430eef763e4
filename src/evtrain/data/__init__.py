"""Loaders as the loop sees them: lengths, limits, position and batch sizes."""
