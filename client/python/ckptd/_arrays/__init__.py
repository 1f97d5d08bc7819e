"""The arrays of NumPy, PyTorch and JAX."""
