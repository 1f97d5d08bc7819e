"""The items of an Orbax checkpoint: what is stored for each kind of `args`, and how it comes back.

An item is a "tree", "json", or the "files" that a handler of another library writes, such as the
one for Grain's iterators."""

import json
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from .._arrays.numpy import stored_dtype
from .._native.library import BOOL, DICT, FLOAT, INT, LIST, TENSOR
from .._ranks.group import Deadline, Group
from .._tree.keys import KeyPath, dotted, literal
from .._tree.stored import Stored
from ..errors import Unsupported
from . import orbax_trees as trees
from .orbax_options import check_fields

_KINDS = {
    **dict.fromkeys([ocp.args.JsonSave, ocp.args.JsonRestore], "json"),
    **dict.fromkeys([ocp.args.StandardSave, ocp.args.StandardRestore], "tree"),
    **dict.fromkeys([ocp.args.PyTreeSave, ocp.args.PyTreeRestore], "tree"),
}


def kind_of(args: Any) -> str:
    """Raises Unsupported for `args` that are not served."""
    if kind := _KINDS.get(type(args)):
        check_fields(args, ["item", "restore_args", "partial_restore"])
        return kind
    try:
        # Orbax's asynchronous handlers need a directory that all processes share.
        if not issubclass(ocp.args.get_registered_handler_cls(args), ocp.AsyncCheckpointHandler):
            return "files"
    except (TypeError, ValueError):
        pass
    served = ", ".join(each.__name__ for each in _KINDS)
    raise Unsupported(
        f"ckptd.orbax does not serve {type(args).__name__}, only {served}, and the args of a "
        "synchronous handler"
    )


def as_json(value: Any) -> Any:
    def listed(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise Unsupported(f"{type(array).__qualname__} cannot be saved as JSON")
        return array.tolist()

    return json.loads(json.dumps(value, default=listed))


def to_store(args: Any, kind: str, group: Group) -> Any:
    """Collective for files. Every process stores all of them, as if it saw a shared directory."""
    if kind != "files":
        return as_json(args.item) if kind == "json" else trees.plain(args.item)

    def write() -> dict[str, str]:
        with tempfile.TemporaryDirectory() as folder:
            handler = ocp.args.get_registered_handler_cls(args)()
            handler.save(epath.Path(folder), args=args)
            paths = (path for path in pathlib.Path(folder).rglob("*") if path.is_file())
            return {str(path.relative_to(folder)): path.read_bytes().hex() for path in paths}

    written = group.gather("save", write, Deadline(None))
    files = {name: text for own in reversed(written) for name, text in own.items()}
    return {name: bytes.fromhex(files[name]) for name in sorted(files)}


class Wanted:
    """One item of a restore. `like` and `skip` are for the load, whose result goes to `finish`."""

    def __init__(self, name: str, args: Any, node: Stored | None) -> None:
        self.skip: list[str] = []
        self._name, self._args = name, args
        self._kind = None if args is None else kind_of(args)
        self._item = args.item if self._kind == "tree" else None
        self._is_partial = getattr(args, "partial_restore", False)
        self._conversions: list[tuple[KeyPath, Callable[[Any], Any]]] = []
        how = trees.plain(getattr(args, "restore_args", None)) if self._kind == "tree" else None
        self.like = self._template(trees.plain(self._item), how, node, (name,))

    def _template(self, like: Any, how: Any, node: Stored | None, path: KeyPath) -> Any:
        """`how` is the part of `restore_args` for this path."""
        if like is ... or node is None and self._is_partial:  # `...` is ocp.PLACEHOLDER
            self.skip.append(literal(dotted(path)))
            return like
        if node is None:
            return like
        if node.kind < LIST:
            is_number = node.kind in (TENSOR, BOOL, INT, FLOAT)
            is_asked = isinstance(how, ocp.RestoreArgs) and (how.restore_type or how.dtype)
            return self._leaf(like, how, node, path) if is_number and is_asked else like

        stored = {child.name: child for child in node.children}
        if like is None and how and stored:
            like = dict.fromkeys(stored) if node.kind >= DICT else [None] * len(stored)
        if type(like) not in (dict, list):
            return like
        hows = dict(enumerate(how)) if type(how) is list else how if type(how) is dict else {}
        made = {
            key: self._template(child, hows.get(key), stored.get(key), (*path, key))
            for key, child in (like.items() if type(like) is dict else enumerate(like))
        }
        if type(like) is list:
            return list(made.values())
        if self._is_partial:
            self.skip += [literal(dotted((*path, key))) for key in stored if key not in like]
        return made

    def _leaf(self, like: Any, how: Any, node: Stored, path: KeyPath) -> Any:
        """The template has the stored dtype, and the cast that `how` asks for follows the load."""
        is_tensor = node.kind == TENSOR
        dtype = stored_dtype(node) if is_tensor else np.asarray(node.value).dtype
        kind = how.restore_type or (jax.Array if node.type == "jax.Array" else np.ndarray)
        if not issubclass(kind, jax.Array):

            def on_host(value: Any) -> Any:
                array = np.asarray(value, how.dtype)
                return array if issubclass(kind, np.ndarray) else kind(array.item())

            self._conversions.append((path, on_host))
            return np.broadcast_to(np.zeros((), dtype), node.shape) if is_tensor else None

        def typed(array: Any) -> Any:
            if impl := node.notes.get("prng_impl"):
                return jax.random.wrap_key_data(array, impl=impl)
            return array if how.dtype in (None, array.dtype) else array.astype(how.dtype)

        self._conversions.append((path, typed))
        sharding = getattr(how, "sharding", None) or getattr(like, "sharding", None)
        if getattr(how, "mesh", None) is not None and how.sharding is None:
            sharding = jax.sharding.NamedSharding(how.mesh, how.mesh_axes)
        return jax.ShapeDtypeStruct(
            getattr(how, "global_shape", None) or node.shape,
            dtype if is_tensor else jax.dtypes.canonicalize_dtype(dtype),
            sharding=trees.jax_sharding(sharding),
        )

    def finish(self, tree: dict[str, Any]) -> Any:
        """Takes this item from the loaded tree, and gives what Orbax's manager would."""
        for (*above, key), convert in self._conversions:
            parent: Any = tree
            for step in above:
                parent = parent[step]
            parent[key] = convert(parent[key])
        if self._kind != "files":
            return trees.dressed(self._item, tree[self._name], self._name)
        with tempfile.TemporaryDirectory() as folder:
            for name, data in tree[self._name].items():
                path = pathlib.Path(folder, name).resolve()
                if not path.is_relative_to(pathlib.Path(folder).resolve()):
                    raise Unsupported(f'item "{self._name}" has a file outside its folder: {name}')
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            handler = ocp.args.get_registered_handler_cls(self._args)()
            return handler.restore(epath.Path(folder), args=self._args)
