"""What the adapters for training frameworks are built from."""
