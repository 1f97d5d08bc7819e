"""libckpt's calls, and a run's handles."""
