"""Settings that a study gives as lists, each value of which is tried."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from bigfair.core.console import warn
from bigfair.core.errors import InputError

# One value of these is a list already, so it takes a list of lists to try several.
_LISTS = ("fields", "context")
_TERM = "loss_terms."

Sweep = dict[str, list[Any]]


def split_lists(settings: Mapping[str, Any], place: str) -> tuple[dict[str, Any], Sweep]:
    """The settings that have one value, and the values to try for each of the others."""
    flat = dict(settings)
    if isinstance(flat.get("loss_terms"), dict):
        flat["loss_terms"] = {}
        flat |= {_TERM + term: weight for term, weight in settings["loss_terms"].items()}
    fixed, sweep = {}, {}
    for name, given in flat.items():
        if not _is_several(name, given, place):
            fixed[name] = given
        elif given:
            sweep[name] = list({repr(value): value for value in given}.values())
        else:
            raise InputError(f"{place}: {name} is an empty list. Give it a value, or leave it out.")
    # By name, so that the order of a file's lines does not rename its runs.
    return fixed, dict(sorted(sweep.items()))


def _is_several(name: str, given: object, place: str) -> bool:
    if not isinstance(given, list) or name not in _LISTS:
        return isinstance(given, list)
    if any(isinstance(value, list) for value in given):
        return True
    if len(given) > 1 and any("," in str(value) for value in given):
        warn(f"{place}: {name} = {json.dumps(given)} is one value. Lists in a list are several.")
    return False


def combinations(sweep: Sweep) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*sweep.values()):
        yield dict(zip(sweep, values, strict=True))


def with_terms_joined(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`split_lists` makes a setting of each loss term's weight. Training takes one table."""
    terms = {k.removeprefix(_TERM): v for k, v in settings.items() if k.startswith(_TERM)}
    others = {k: v for k, v in settings.items() if not k.startswith(_TERM)}
    return others | ({"loss_terms": terms} if terms else {})


def as_text(value: object) -> str:
    """As tables and folders name it. 3 and 3.0 are one value."""
    if isinstance(value, list):
        return "+".join(map(as_text, value)) or "none"
    if isinstance(value, dict):
        return as_text([f"{name} {as_text(each)}" for name, each in sorted(value.items())])
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")
