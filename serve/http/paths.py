"""Ids in a route's path, where they may hold any character."""

from starlette.convertors import PathConvertor, register_url_convertor

from bigfair.core.errors import InputError
from bigfair.serve.http.messages import LONGEST_ID

ANY_TEXT = "any_text"


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # Starlette's own stops at a line break.


register_url_convertor(ANY_TEXT, _AnyText())


def checked_id(text: str) -> str:
    if not 0 < len(text) <= LONGEST_ID:
        raise InputError(f"an id has from 1 to {LONGEST_ID} characters.")
    return text
