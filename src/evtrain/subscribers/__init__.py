"""The built-in observers. They know only events, and load without torch."""
