"""Checkpoints: a snapshot on the training thread, an atomic write in the background."""
