"""The secret in a URI, such as Azure's SAS token. Nothing that is stored or printed has it.

This process remembers the secrets that it was given. One serves its URI and all below it on the
same server, so a place can be passed on by its plain name.
"""

import os
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, unquote, urlencode

_SECRET_NAME = re.compile(
    r"^sig$|signature|secret|token|password|credential(?!_kind)|(access|account).?key|^x-(amz|goog)-",
    re.IGNORECASE,
)
_GO_WITH_CLIENT_SECRET = ("tenant_id", "client_id")  # Arrow refuses them without it.
# A password may hold a slash. After a host that can have a port, digits and a slash are no password.
_PASSWORD = re.compile(
    r"\b((?:s3a?|gcs|gs):/+[^/:\s]*|[a-z][a-z0-9+.-]{1,15}:/+[^/:\s\[]*(?!:\d+[/?]))(:[^@\s]+)@",
    re.IGNORECASE,
)
_URI_WITH_QUERY = re.compile(r"""(:/[^?\n"'<>]{0,2048}\?[^\s"'<>]*[^\s"'<>.,:;)\\])""")

SECRETS_VARIABLE = "BIGFAIR_SIGNED_URIS"  # URIs with their secrets, split at spaces

# With these fields of its query, Arrow connects to another server than the URI's host names.
_SERVER_FIELDS = ("blob_storage_authority", "dfs_storage_authority", "endpoint_override")

_remembered: dict[str, str] = {}  # the latest URI with a secret, for each folder


def holds_password(uri: str) -> bool:
    return bool(_PASSWORD.match(uri))


def split_secret(uri: str) -> tuple[str, str]:
    """The URI without the secret fields of its query, and those fields. The rest keeps its spelling."""
    base, _, query = uri.partition("?")
    fields = [(unquote(field.partition("=")[0]), field) for field in query.split("&")]
    names = {name for name, _ in fields}
    secret = {name for name in names if _SECRET_NAME.search(name)}
    if "sig" in names:  # All of a token's fields change with it. Arrow's own options have a _.
        secret |= {name for name in names if "_" not in name}
    if "client_secret" in names:
        secret.update(_GO_WITH_CLIENT_SECRET)
    if not secret or ":/" not in base:
        return uri, ""
    public = "&".join(field for name, field in fields if name not in secret)
    return with_query(base, public), "&".join(field for name, field in fields if name in secret)


def with_query(uri: str, fields: str) -> str:
    return f"{uri}{'&' if '?' in uri else '?'}{fields}" if fields else uri


def without_secrets(text: str) -> str:
    """For a message, which may quote what the user typed, or a library's error."""
    text = _PASSWORD.sub(r"\1:***@", text)
    return _URI_WITH_QUERY.sub(lambda uri: split_secret(uri[0])[0], text)


def remember_secret(uri: str, secret: str) -> None:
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
    return dict(os.environ) | ({SECRETS_VARIABLE: listed} if listed else {})


def in_one_container(uri: str, other: str) -> bool:
    """Azure names the container before the @ of a dfs host, and otherwise as the first folder."""
    names = 3 if re.match(r"[^/]*//[^/]*@[^/]*\.dfs\.", uri) else 4
    return _folder(uri).split("/")[:names] == _folder(other).split("/")[:names]


def _in_variable() -> list[str]:
    return os.environ.get(SECRETS_VARIABLE, "").split()


def _folder(uri: str) -> str:
    """Its server and path, as a prefix of those of all that lies below it."""
    base, _, query = uri.partition("?")
    server = sorted(field for field in parse_qsl(query) if field[0] in _SERVER_FIELDS)
    return f"{urlencode(server)} {unquote(base).rstrip('/')}/"


def _nearest(uri: str, signed: Iterable[str]) -> str:
    by_folder = {_folder(each): each for each in list(signed)}  # Another thread may add one.
    above = [folder for folder in by_folder if _folder(uri).startswith(folder)]
    return split_secret(by_folder[max(above, key=len)])[1] if above else ""
