"""Converts trees to and from the form in which Orbax saves them. Whatever classes a tree is made
of, that form has only lists and dicts with text keys."""

from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint._src.metadata import tree as their_trees

from .._arrays.jax import _key_name, _one_level
from .._arrays.numpy import stored_dtype
from .._native.library import DICT, LIST, NONE, STRING, TENSOR, TUPLE
from .._tree.stored import Stored
from ..errors import Mismatch


def _children(tree: Any) -> tuple[dict[str, Any] | list[Any], Any]:
    children, structure = _one_level(tree)
    if children and isinstance(children[0][0][0], jax.tree_util.SequenceKey):
        return [child for _, child in children], structure
    return {str(_key_name(path[0])): child for path, child in children}, structure


def plain(tree: Any) -> Any:
    """A state or a template as lists and dicts. A template's leaves may be Orbax's metadata."""
    if isinstance(tree, ocp.metadata.value.Metadata):
        return _template_of(tree)
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    children, _ = _children(tree)
    if not children:
        return tree if type(tree) in (dict, list, tuple) else None
    if isinstance(children, list):
        return [plain(child) for child in children]
    return {key: plain(child) for key, child in children.items()}


def _template_of(leaf: Any) -> Any:
    """The template for a leaf of Orbax's metadata. None loads the leaf as it was saved."""
    sharding = getattr(leaf, "sharding", None)
    if sharding is None:
        return None
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax_sharding(sharding))


def jax_sharding(given: Any) -> Any:
    """Orbax also takes its own metadata for a sharding, and a layout that has one."""
    if hasattr(given, "to_jax_sharding"):
        return given.to_jax_sharding()
    return getattr(given, "sharding", given)


def dressed(like: Any, value: Any, key: str) -> Any:
    """`value`, which was loaded with `plain(like)`, in the classes of `like`."""
    if like is None or jax.tree_util.all_leaves([like]):
        return value
    children, structure = _children(like)
    keys = list(children) if isinstance(children, dict) else range(len(children))
    if len(value or ()) != len(keys):  # a load lets plain data differ in size
        raise Mismatch(f'"{key}" has {len(value)} entries in the checkpoint, and {len(keys)} here')
    nodes: Any = children
    return structure.unflatten([dressed(nodes[k], value[k], f"{key}.{k}") for k in keys])


def metadata(node: Stored) -> Any:
    """The stored tree, with Orbax's metadata for leaves. Newer releases wrap it in a class."""
    wrap = getattr(their_trees, "build_default_tree_metadata", lambda tree: tree)
    return wrap(_metadata(node, ""))


def _metadata(node: Stored, name: str) -> Any:
    if node.kind >= LIST:
        children = {c.name: _metadata(c, f"{name}.{c.name}".lstrip(".")) for c in node.children}
        if node.kind >= DICT:
            return children
        return (tuple if node.kind == TUPLE else list)(children.values())
    if node.kind == NONE:
        return None
    if node.kind == STRING:
        return ocp.metadata.value.StringMetadata(name=name, directory=None)
    if node.kind == TENSOR:
        return ocp.metadata.value.ArrayMetadata(name, None, node.shape, None, stored_dtype(node))
    return ocp.metadata.value.ScalarMetadata(name, None, dtype=np.asarray(node.value).dtype)
