"""The arguments of a Run and of a save, as libckpt takes them."""

import datetime
import difflib
import operator
import os
import re
from collections.abc import Collection, Iterable, Mapping
from ctypes import c_char_p
from typing import Any, SupportsFloat, SupportsIndex

from .._tree.keys import Globs, as_list
from ..errors import Invalid
from .client import timeout_field
from .library import Metric, Pair, SaveOptions, c_array, c_text, check, library

Policy = list[tuple[str, str]]
Metrics = Mapping[str, SupportsFloat] | None
Meta = Mapping[str, object] | None


def policy_rules(**options: Any) -> Policy:
    """Each rule as `ckpt policy` takes it. Checked now: the first save may be hours off."""
    rules = [
        (name.replace("_", "-"), text)
        for name, value in options.items()
        if value is not None
        for text in _rule_values(name, value)
    ]
    if rules:
        check(library().check_policy(_pairs(rules, "a policy rule"), len(rules)))
    return rules


def rule_of(policy: Policy, name: str) -> str | None:
    """The first, of a rule that can be given many times."""
    return next((value for rule, value in policy if rule == name), None)


def best_metric(rule: str) -> tuple[str, bool]:
    """Of a keep-best rule: the metric's name, and whether its highest value is the best."""
    rule = re.sub(r":\d+$", "", rule)
    return re.sub(r":(min|max)$", "", rule), rule.endswith(":max")


def _rule_values(name: str, value: Any) -> list[str]:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if name == "keep_within" and isinstance(value, int | float):
        return [f"{value:.0f}s"]
    if isinstance(value, Mapping):
        return [f"{key}:{detail}" for key, detail in value.items()]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(each) for each in value]
    return [str(int(value) if isinstance(value, float) and value.is_integer() else value)]


def mirror_address(given: str | os.PathLike[str] | None) -> str | None:
    """A folder is made absolute, so that it outlasts a change of directory."""
    if given is not None and not isinstance(given, str | os.PathLike):
        raise Invalid(f'mirror must be "s3://BUCKET/PREFIX" or a folder, not {given!r}')
    address = os.environ.get("CKPT_MIRROR", "") if given is None else os.fspath(given)
    if not address or re.match(r"(?i:s3)://[\w.-]+(/|$)|file:///", address):
        return address or None
    if ":" in address.partition("/")[0]:  # not shown: it may hold a password
        raise Invalid(
            f'the mirror that begins with "{address.partition(":")[0]}:" is neither a folder nor '
            'a string "s3://BUCKET/PREFIX"; credentials and endpoints go in AWS_* variables'
        )
    return os.path.abspath(os.path.expanduser(address))


def step_number(step: SupportsIndex) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        order = "; the order is save(step, state)" if isinstance(step, Mapping) else ""
        raise Invalid(f"a step is a whole number, not {type(step).__name__}{order}") from None
    if not 0 <= number < 2**63:
        raise Invalid(f"a step is from 0 to 2**63 - 1, not {number}")
    return number


def which_text(which: SupportsIndex | str) -> str:
    try:
        return which if isinstance(which, str) else str(step_number(which))
    except Invalid:
        given = which if isinstance(which, int | float) else f"a {type(which).__name__}"
        template = "; a template goes in load(like=state)" if isinstance(which, Mapping) else ""
        raise Invalid(
            'a checkpoint is named by its step, "latest", "healthy", "best", "id:N" or a tag, '
            f"not by {given}{template}"
        ) from None


def metric_value(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise Invalid(f'the metric "{name}" is not one number: {cause}') from None


def _metric(name: str, value: Any) -> Metric:
    return Metric(c_text(name, "a metric's name"), metric_value(name, value))


def _pairs(pairs: Iterable[tuple[str, object]], what: str) -> Any:
    return c_array(Pair, [Pair(c_text(k, what), c_text(str(v), what)) for k, v in pairs])


def texts(given: Globs, what: str) -> Any:
    return c_array(c_char_p, [c_text(text, what) for text in as_list(given)])


def misspelt_best(policy: Policy, metrics: Collection[str]) -> str | None:
    """A metric that keep_best names may come later, but hardly beside one of nearly that name."""
    for name in (best_metric(value)[0] for rule, value in policy if rule == "keep-best"):
        for close in difflib.get_close_matches(name, metrics, 1, 0.8):
            if close != name:
                return f'keep_best ranks checkpoints by "{name}", but they have "{close}"'
    return None


def check_mappings(metrics: Metrics, meta: Meta) -> None:
    for name, given in ("metrics", metrics), ("meta", meta):
        if given is not None and not hasattr(given, "items"):
            raise Invalid(f"{name} must be a dict of names and values, not {type(given).__name__}")


def save_options(
    metrics: Metrics,
    meta: Meta,
    tags: Globs,
    versions: Mapping[str, str],
    policy: Policy,
    timeout: float | None,
) -> SaveOptions:
    check_mappings(metrics, meta)
    options = SaveOptions(timeout_ms=timeout_field(timeout))
    for field, count, array in (
        (
            "metrics",
            "metric_count",
            c_array(Metric, [_metric(*m) for m in (metrics or {}).items()]),
        ),
        ("meta", "meta_count", _pairs((meta or {}).items(), "metadata")),
        ("versions", "version_count", _pairs(versions.items(), "a version")),
        ("tags", "tag_count", texts(tags, "a tag")),
        ("policy", "policy_count", _pairs(policy, "a policy rule")),
    ):
        if array:
            setattr(options, field, array)
            setattr(options, count, len(array))
    return options
