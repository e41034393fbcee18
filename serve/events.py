"""From the rows of `POST /events` to one entry of the state, each joined to the list that it was in.

A request's id encodes what was served, so nothing is stored for a request, and a crash loses nothing.
It is signed with the state's secret, since it comes back from readers' browsers, and a made-up arm or
experiment would spoil an A/B test.
"""

import base64
import hashlib
import hmac
import os
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

from pydantic import TypeAdapter

from bigfair.core.hashing import key_of
from bigfair.events.ids import id_of
from bigfair.recommend.arguments import as_context, with_origin
from bigfair.serve.messages import Counted, View, sound_rows
from bigfair.serve.state.entries import Entry, Placement, is_erased
from bigfair.serve.state.histories import History
from bigfair.serve.worker import Worker
from bigfair.signals.facts import OWN_LIST_MARK
from bigfair.signals.live.events import IN_THE_FUTURE, TOO_OLD, Event

MOST_PLACES = 100

_RANDOM_BYTES, _BYTES_OF_A_PLACE, _BYTES_OF_A_READER, _SIGNATURE_BYTES = 8, 3, 4, 8
_MOST_BYTES_OF_FIELDS = 1_000  # so that the id is within `LONGEST_ID`


def count_views(worker: Worker, rows: Sequence[object]) -> Counted:
    read = partial(_read_view, worker, cache(worker.histories.of))
    sound, faults = sound_rows(rows, "events", read)
    kept = [each for each in sound if not is_erased(each[0], worker.replica.state.erased)]
    events = [event for event, _ in kept]
    unknown = worker.unknown(event.news_id for event in events)
    placements = [placement for _, placement in kept] if worker.log_writer else None
    receipt = worker.write(Entry(events=events, unknown=unknown, placements=placements))
    if worker.options.remember:
        # Repeats too, since the first attempt may have failed between these two writes.
        outcomes = zip(events, receipt.outcomes, strict=True)
        worker.histories.add(e for e, o in outcomes if o not in (TOO_OLD, IN_THE_FUTURE))
    unusual = {"malformed": len(rows) - len(sound), "erased": len(sound) - len(events)}
    reasons = receipt.left_out | {reason: count for reason, count in unusual.items() if count}
    left_out = sum(reasons.values())
    return Counted(taken=receipt.taken, left_out=left_out, reasons=reasons, faults=faults)


def _read_view(
    worker: Worker, history_of: Callable[[str], History], row: object
) -> tuple[Event, Placement]:
    """What the event says itself wins, since a site may reorder a list."""
    view, secret = View.model_validate(row), worker.replica.state.secret
    news_id = worker.article_id(view.news_id)
    user_id = worker.reader(view.user_id)
    page = view.page
    context = as_context(view.context)
    placement = Placement(view.position)
    if view.impression_id and (request := read_request_id(view.impression_id, secret)):
        served, positions = request
        served = served.as_seen_by(reader_mark(user_id, secret))
        page, context = page or id_of(served.page), context or served.context
        served_at = position_of(news_id, positions)
        placement = Placement(
            position=view.position or served_at,
            model=served.model,
            arm=served.arm,
            arm_share=served.arm_share,
            experiment=served.experiment,
            history_length=served.history_length,
            # A story that the site put in itself was not placed by chance.
            shuffled=served.shuffled and served_at is not None,
        )
    # What no request id tells, we may remember: whether the reader was cold, and their arm.
    length, running = placement.history_length, worker.experiment
    if length is None and not user_id:
        length = 0
    elif length is None and user_id and worker.options.remember and worker.replica.can_read:
        length = history_of(user_id).before(view.time)[1]
    if running and user_id and not placement.model and view.time >= running.since:
        assigned = running.plan.assign(user_id)._asdict()
        placement = Placement(view.position, history_length=length, **assigned)
    threshold = worker.replica.model.folder.record.cold_threshold
    is_cold = None if length is None else length <= threshold
    seen = news_id, view.time, view.clicked, user_id, view.impression_id, page
    event = Event(*seen, tuple(context.items()), placement.position, is_cold=is_cold)
    return worker.catalogue_for(news_id).described(with_origin(event)), placement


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
