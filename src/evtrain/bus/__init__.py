"""Mailboxes and actors: how events leave the training thread and commands come back."""
