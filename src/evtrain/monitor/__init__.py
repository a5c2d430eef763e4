"""Watching and steering a run from outside: the server, its dashboard, and the client."""
