"""Telling the views of our own lists from those of others'. Only others' exposure is evidence."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence

from bigfair.signals.live.events import Event, is_own_list

_MOST_READERS, _MOST_PLACES = 20_000, 100
_LISTS_OF_A_READER, _LISTS_OF_THE_LOGGED_OUT = 3, 100


def with_origin(event: Event) -> Event:
    """Without an id nobody can tell, and it is safer not to count it as others' exposure."""
    return event._replace(is_ours=not event.impression_id or is_own_list(event.impression_id))


class GivenLists:
    """The latest front pages of one `Recommender`. A service has them in its request ids."""

    def __init__(self) -> None:
        self._lists: OrderedDict[str | None, deque[list[str]]] = OrderedDict()

    def add(self, user_id: str | None, listed: list[str]) -> None:
        kept = _LISTS_OF_A_READER if user_id else _LISTS_OF_THE_LOGGED_OUT
        self._lists.setdefault(user_id, deque(maxlen=kept)).appendleft(listed[:_MOST_PLACES])
        self._lists.move_to_end(user_id)
        if len(self._lists) > _MOST_READERS:
            self._lists.popitem(last=False)

    def placed(self, events: Sequence[Event]) -> list[Event]:
        """Those of a list that we gave are ours under any id, and get a position if they have none."""
        placed, impressions = list(map(with_origin, events)), defaultdict(list)
        for number, event in enumerate(events):
            impressions[event.user_id, event.impression_id].append(number)
        for (user_id, _), numbers in impressions.items():
            shown = list(dict.fromkeys(events[number].news_id for number in numbers))
            if listed := self._list_with(shown, user_id):
                for number in numbers:
                    event = events[number]
                    position = event.position or listed.index(event.news_id) + 1
                    placed[number] = event._replace(is_ours=True, position=position)
        return placed

    def _list_with(self, shown: list[str], user_id: str | None) -> list[str] | None:
        """In the same order, since an editor may well choose the same few stories."""
        lists, ids = self._lists.get(user_id, ()), set(shown)
        return next((each for each in lists if [n for n in each if n in ids] == shown), None)
