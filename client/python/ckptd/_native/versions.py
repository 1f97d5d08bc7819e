"""The frameworks' versions: those that a checkpoint records, and the oldest that ckptd supports."""

import functools
import re
import sys

from ..errors import Unsupported

_PACKAGES = (
    *("ckptd", "numpy", "ml_dtypes", "torch", "jax", "jaxlib", "flax", "optax"),
    *("lightning", "pytorch_lightning", "transformers", "peft", "accelerate", "deepspeed"),
)

# By the name of the module. tests/requirements-oldest.txt installs these for `./setup oldest`.
OLDEST = {
    "torch": "2.5",
    "lightning": "2.4",
    "pytorch_lightning": "2.4",
    "transformers": "4.47",
    "accelerate": "1.2",
    "peft": "0.14",
    "deepspeed": "0.16",
    "jax": "0.4.38",
    "orbax.checkpoint": "0.11",
}


def _version_of(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__version__", ""))


def current_versions() -> dict[str, str]:
    versions = {"python": ".".join(map(str, sys.version_info[:3]))}
    return versions | {name: version for name in _PACKAGES if (version := _version_of(name))}


def require_supported(*modules: str) -> None:
    """Raises Unsupported if one of these modules is imported, and is older than OLDEST says."""
    for module in modules:
        version, oldest = _version_of(module), OLDEST.get(module, "0")
        if () < _release(version) < _release(oldest):
            raise Unsupported(
                f"ckptd needs {module} {oldest} or later, and this is {module} {version}"
            )


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    """The leading numbers, so that a vendor's build such as "2.5.0a0+nv24" counts as 2.5.0."""
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()
