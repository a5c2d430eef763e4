"""Ready-made hooks. Their state is saved with the run's."""
