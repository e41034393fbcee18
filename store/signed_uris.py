"""The secrets of the URIs that this process was given. Nothing that is stored or printed has them.

A secret serves its URI and all below it on the same server, so a place can be passed on by its
plain name.
"""

import os
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, unquote, urlencode

from bigfair.core.uris import split_secret, with_query

VARIABLE = "BIGFAIR_SIGNED_URIS"  # URIs with their secrets, split at spaces

# With these fields of its query, Arrow connects to another server than the URI's host names.
_SERVER_FIELDS = ("blob_storage_authority", "dfs_storage_authority", "endpoint_override")

_remembered: dict[str, str] = {}  # the latest URI with a secret, for each folder


def remember(uri: str, secret: str) -> None:
    _remembered[_folder(uri)] = with_query(uri, secret)


def secret_for(uri: str) -> str:
    """That of the nearest URI that this one lies in. A remembered one wins over the variable's."""
    return _nearest(uri, _remembered.values()) or _nearest(uri, _in_variable())


def with_secret(uri: str) -> str:
    """With its remembered secret, for the command line of a launcher that passes no variable on."""
    return with_query(uri, _nearest(uri, _remembered.values()))


def environment_with_secrets() -> dict[str, str]:
    """For a child process, which then finds the same secret for each URI as this one does."""
    inherited = [uri for uri in _in_variable() if not _nearest(uri, _remembered.values())]
    listed = " ".join(uri.replace(" ", "%20") for uri in (*inherited, *_remembered.values()))
    return dict(os.environ) | ({VARIABLE: listed} if listed else {})


def in_one_container(uri: str, other: str) -> bool:
    """Azure names the container before the @ of a dfs host, and otherwise as the first folder."""
    names = 3 if re.match(r"[^/]*//[^/]*@[^/]*\.dfs\.", uri) else 4
    return _folder(uri).split("/")[:names] == _folder(other).split("/")[:names]


def _in_variable() -> list[str]:
    return os.environ.get(VARIABLE, "").split()


def _folder(uri: str) -> str:
    """Its server and path, as a prefix of those of all that lies below it."""
    base, _, query = uri.partition("?")
    server = sorted(field for field in parse_qsl(query) if field[0] in _SERVER_FIELDS)
    return f"{urlencode(server)} {unquote(base).rstrip('/')}/"


def _nearest(uri: str, signed: Iterable[str]) -> str:
    by_folder = {_folder(each): each for each in list(signed)}  # Another thread may add one.
    above = [folder for folder in by_folder if _folder(uri).startswith(folder)]
    return split_secret(by_folder[max(above, key=len)])[1] if above else ""
