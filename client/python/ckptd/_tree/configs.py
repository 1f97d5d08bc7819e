"""The form of OmegaConf's configs, which are stored as the plain dicts and lists that they give.

A config may be read-only, and may hold interpolations, so a load sets only the values that
differ."""

import copy
import re
import sys
from typing import Any

from .._native.library import DICT, LIST
from .forms import Branch, Items


def is_config(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("omegaconf"), "Container", ()))


def config_form(config: Any) -> Branch:
    keyed = isinstance(config, sys.modules["omegaconf"].DictConfig)
    return Branch(
        DICT if keyed else LIST,
        None,
        _items(config),
        lambda items: _assign(copy.deepcopy(config), items),
        lambda items: _assign(config, items),
        grows=not keyed or not config,
    )


def _items(config: Any) -> Items:
    keyed = isinstance(config, sys.modules["omegaconf"].DictConfig)
    return [(key, _value(config, key)) for key in (config if keyed else range(len(config)))]


def _value(config: Any, key: Any) -> Any:
    """A value that is missing, or that cannot be resolved, is given as it is written."""
    omegaconf = sys.modules["omegaconf"]
    try:
        return config[key]
    except omegaconf.errors.OmegaConfBaseException:
        return omegaconf.OmegaConf.to_container(config)[key]


def _assign(config: Any, items: Items) -> Any:
    omegaconf = sys.modules["omegaconf"]
    old = dict(_items(config))
    with omegaconf.read_write(config), omegaconf.open_dict(config):
        for key, value in items:
            if key not in old and isinstance(config, omegaconf.ListConfig):
                config.append(_literal(value))
            # The value is read again, since it may be interpolated from one that was just set.
            elif key not in old or repr(_value(config, key)) != repr(value):
                config[key] = _literal(value)
        kept = dict(items)
        for key in reversed(old):
            if key not in kept:
                del config[key]
    return config


def _literal(value: Any) -> Any:
    """Escapes interpolations, through which a checkpoint could call the program's resolvers."""
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
