"""A request's id encodes what was served, so any replica can join an event to its list.

So nothing is stored for a request, and a crash loses nothing. It is signed with the state's secret,
since it comes back from readers' browsers, and a made-up arm or experiment would spoil an A/B test.
"""

import base64
import hashlib
import hmac
import os
from functools import lru_cache
from typing import NamedTuple

from pydantic import TypeAdapter

from bigfair.core.hashing import key_of
from bigfair.signals.facts import OWN_LIST_MARK

MOST_PLACES = 100

_RANDOM_BYTES, _BYTES_OF_A_PLACE, _BYTES_OF_A_READER, _SIGNATURE_BYTES = 8, 3, 4, 8
_MOST_BYTES_OF_FIELDS = 1_000  # so that the id is within `LONGEST_ID`


class ServedList(NamedTuple):
    model: str
    arm: str | None
    history_length: int | None
    page: str | None
    context: dict[str, str]
    shuffled: bool = False
    arm_share: float | None = None
    experiment: str | None = None
    reader: str | None = None  # a `reader_mark`

    def as_seen_by(self, reader: str | None) -> "ServedList":
        """A cached page shows one reader's list to others, who have neither that arm nor that past."""
        if None in (reader, self.reader) or reader == self.reader:
            return self
        return ServedList(self.model, None, None, self.page, {}, self.shuffled)


_SERVED = TypeAdapter(ServedList)


def request_id(served: ServedList, listed: list[str], secret: bytes) -> str:
    if len(fields := _SERVED.dump_json(served)) > _MOST_BYTES_OF_FIELDS:
        fields = _SERVED.dump_json(served._replace(page=None, context={}))
    places = b"".join(map(_short_key, listed[:MOST_PLACES]))
    content = os.urandom(_RANDOM_BYTES) + fields + b"\n" + places
    signed = content + _signature(content, secret)
    return OWN_LIST_MARK + base64.urlsafe_b64encode(signed).decode().rstrip("=")


@lru_cache(2**10)
def read_request_id(text: str, secret: bytes) -> tuple[ServedList, dict[bytes, int]] | None:
    """What was served, and the positions for `position_of`. None for any other impression id."""
    if not text.startswith(OWN_LIST_MARK):
        return None
    try:
        decoded = base64.urlsafe_b64decode(text.removeprefix(OWN_LIST_MARK) + "==")
        content = decoded[:-_SIGNATURE_BYTES]
        fields, _, places = content[_RANDOM_BYTES:].partition(b"\n")
        served = _SERVED.validate_json(fields)
    except ValueError:
        return None
    if not hmac.compare_digest(decoded[-_SIGNATURE_BYTES:], _signature(content, secret)):
        return None
    keys = (places[at : at + _BYTES_OF_A_PLACE] for at in range(0, len(places), _BYTES_OF_A_PLACE))
    return served, {key: position for position, key in enumerate(keys, 1)}


def reader_mark(user_id: str | None, secret: bytes) -> str | None:
    """It tells two readers apart, and tells whoever sees the page nothing about either."""
    return user_id and _signature(user_id.encode(), secret)[:_BYTES_OF_A_READER].hex()


def position_of(news_id: str, positions: dict[bytes, int]) -> int | None:
    return positions.get(_short_key(news_id))


@lru_cache(2**15)
def _short_key(news_id: str) -> bytes:
    return key_of(news_id).to_bytes(8)[-_BYTES_OF_A_PLACE:]


def _signature(content: bytes, secret: bytes) -> bytes:
    return hashlib.blake2b(content, key=secret, digest_size=_SIGNATURE_BYTES).digest()
