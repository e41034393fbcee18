"""Telling the secret in a URI, such as Azure's SAS token, from what names a place and its server."""

import re
from urllib.parse import unquote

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
