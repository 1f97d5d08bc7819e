"""Pairs an optimizer's saved state with its parameters by name. torch pairs them by position, so a
script that builds its layers in another order would give one layer the moments of another.

The names are those that a module in the same state has for the parameters, which a save notes on
the optimizer's node, or else the optimizer's own `param_names`."""

from collections.abc import Callable, Iterable
from typing import Any

from .forms import Stateful
from .keys import KeyPath, dotted
from .stored import Stored

NAMES_NOTE = "parameter_names"  # a name on each line, which is empty for a nameless parameter

Groups = list[dict[str, Any]]  # an optimizer's param_groups


class Unpaired(Exception):
    """The names show that the saved state is that of other parameters."""


def parameter_names(objects: Iterable[tuple[KeyPath, Stateful]]) -> dict[int, str]:
    """Maps the id of each module's parameter to its dotted key. A tied parameter has several keys,
    and gets the alphabetically first, so that the order of the modules does not matter."""
    names: dict[int, str] = {}
    for path, form in objects:
        prefix = f"{dotted(path)}." if path else ""
        for name, parameter in form.parameters() if form.parameters else ():
            key = prefix + name
            if key < names.setdefault(id(parameter), key):
                names[id(parameter)] = key
    return names


def names_in_order(groups: Groups, names: dict[int, str]) -> list[str]:
    return [names.get(id(parameter), "") for group in groups for parameter in group["params"]]


def paired(
    node: Stored, groups: Groups, names: dict[int, str], rename: Callable[[str], str]
) -> Stored:
    """The stored optimizer, with its parameters in the order of `groups`. Gives `node` itself if
    the order is the same or the names are unknown. May raise Unpaired."""
    entries, saved_groups = node.child("state"), node.child("param_groups")
    if not entries or not saved_groups or node.partial:
        return node
    indexes = [_listed(group, "params") for group in saved_groups.children]
    if list(map(len, indexes)) != [len(group["params"]) for group in groups]:
        return node  # the Matcher reports the different sizes
    group_of = [number for number, some in enumerate(indexes) for _ in some]
    there, here = str(node.notes.get(NAMES_NOTE, "")).split("\n"), names_in_order(groups, names)
    if not any(there) or not any(here):
        there = [str(n) for group in saved_groups.children for n in _listed(group, "param_names")]
        here = [str(name) for group in groups for name in group.get("param_names", ())]
    if there == here or not len(there) == len(here) == len(group_of):
        return node

    there = [name and rename(name) for name in there]
    known = set(map(_unwrapped, names.values()))
    sources = _sources(list(map(_unwrapped, there)), list(map(_unwrapped, here)), known)
    for position, source in enumerate(sources):
        # A group's options, and a scheduler's lists, can only go by position.
        if group_of[position] != group_of[source]:
            raise Unpaired(
                f"{here[position] or 'a parameter'} is in group {group_of[source]} in the "
                f"checkpoint, in group {group_of[position]} here"
            )
    if sources == sorted(sources):
        return node

    index_at = [index for some in indexes for index in some]
    moved = {str(index_at[source]): index_at[position] for position, source in enumerate(sources)}
    state = [each.altered(name=moved.get(str(each.name), each.name)) for each in entries.children]
    reordered, start = [], 0
    for group, some in zip(saved_groups.children, indexes, strict=True):
        order = [source - start for source in sources[start : start + len(some)]]
        start += len(some)
        if (own := group.child("param_names")) and len(own.children) == len(some):
            children = [own.children[old].altered(name=new) for new, old in enumerate(order)]
            group = _with_children(group, "param_names", children)
        reordered.append(group)
    return _with_children(_with_children(node, "state", state), "param_groups", reordered)


def _listed(group: Stored, name: str) -> list[Any]:
    found = group.child(name)
    return [each.value for each in found.children] if found else []


def _with_children(node: Stored, name: str, children: list[Stored]) -> Stored:
    return node.altered(
        children=[c.altered(children=children) if c.name == name else c for c in node.children]
    )


def _unwrapped(name: str) -> str:
    """A parameter's name without the parts that torch.compile and activation checkpointing add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _sources(there: list[str], here: list[str], known: set[str]) -> list[int]:
    """For each parameter name in `here`, its position among the saved names in `there`. Parameters
    without a name, or with a new name, keep their order. `known` has the names of all the state's
    parameters, trained or not."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(there):
        positions.setdefault(name, []).append(position)
    found = [positions[name].pop(0) if name and positions.get(name) else None for name in here]
    rest = sorted(position for some in positions.values() for position in some)
    for position in rest:
        if there[position] in known:
            raise Unpaired(f"it trained {there[position]} in the checkpoint, and does not here")
    unnamed = iter(rest)
    return [next(unnamed) if position is None else position for position in found]
