"""The frameworks' versions: those that a checkpoint records, and the oldest that ckptd supports."""

import functools
import importlib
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


def is_supported(module: str) -> bool:
    """False only if the module is imported, and is older than OLDEST says."""
    return not () < _release(_version_of(module)) < _release(OLDEST.get(module, "0"))


def require_supported(*modules: str) -> None:
    for module in modules:
        if not is_supported(module):
            oldest, version = OLDEST[module], _version_of(module)
            raise Unsupported(
                f"ckptd needs {module} {oldest} or later, and this is {module} {version}"
            )


def import_supported(*modules: str) -> None:
    """Call before importing code that is written for these frameworks, which on an older release
    may end in an ImportError about some private name."""
    for module in modules:
        importlib.import_module(module)
        require_supported(module)


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    """The leading numbers, so that a vendor's build such as "2.5.0a0+nv24" counts as 2.5.0."""
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()
