"""From what a step returns and logs to the numbers in events."""
