"""The versions that a checkpoint records: Python's, and those of the frameworks in use."""

import sys

_PACKAGES = (
    *("ckptd", "numpy", "ml_dtypes", "torch", "jax", "jaxlib", "flax", "optax"),
    *("lightning", "pytorch_lightning", "transformers", "peft", "accelerate", "deepspeed"),
)


def current_versions() -> dict[str, str]:
    versions = {"python": ".".join(map(str, sys.version_info[:3]))}
    for name in _PACKAGES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions
