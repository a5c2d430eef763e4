"""Describing calls in a file or in Python, overriding them, building them and saving them."""
