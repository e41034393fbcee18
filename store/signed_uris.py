"""The secrets of the URIs that this process was given. Nothing that is stored or printed has them.

A secret serves its URI and all below it, so a place can be passed on by its plain name.
"""

import os
import re
from urllib.parse import quote, unquote

from bigfair.core.uris import split_secret, with_query

VARIABLE = "BIGFAIR_SIGNED_URIS"  # URIs with their secrets, split at spaces

_given: dict[str, str] = {}


def remember(uri: str, secret: str) -> None:
    _given[_folder(uri)] = secret


def secret_for(uri: str) -> str:
    """From the nearest URI that this one lies in. One that was given wins over the variable's."""
    pairs = map(split_secret, os.environ.get(VARIABLE, "").split())
    return _nearest(uri, _given) or _nearest(uri, {_folder(each): s for each, s in pairs})


def as_given(uri: str) -> str:
    """For the command line of a launcher, which may pass no variable on."""
    return with_query(uri, _nearest(uri, _given))


def environment_with_secrets() -> dict[str, str]:
    """For a child process, whose command line then needs none."""
    given = [with_query(quote(uri, safe=":/@"), secret) for uri, secret in _given.items()]
    listed = " ".join([*os.environ.get(VARIABLE, "").split(), *given])
    return dict(os.environ) | ({VARIABLE: listed} if listed else {})


def in_one_container(uri: str, other: str) -> bool:
    """Azure names the container before the @ of a dfs host, and otherwise as the first folder."""
    names = 3 if re.match(r"[^/]*//[^/]*@[^/]*\.dfs\.", uri) else 4
    return _folder(uri).split("/")[:names] == _folder(other).split("/")[:names]


def _folder(uri: str) -> str:
    return unquote(uri.partition("?")[0]).rstrip("/") + "/"


def _nearest(uri: str, secrets: dict[str, str]) -> str:
    above = [folder for folder in secrets if _folder(uri).startswith(folder)]
    return secrets[max(above, key=len)] if above else ""
