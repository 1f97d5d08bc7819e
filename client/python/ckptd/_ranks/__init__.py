"""Saving and resuming together with other ranks."""
