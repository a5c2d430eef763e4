"""Placement, precision, random state, and copies to the host that do not wait."""
