"""Turns a state into a tree, and fits a stored tree to a state."""
