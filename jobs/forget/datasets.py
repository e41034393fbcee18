"""Forgetting in a dataset: new files first, then every version's manifest, then the old files."""

from collections.abc import Iterable
from functools import cache, partial

import numpy as np

from bigfair.core.ragged import Array
from bigfair.etl.health import count_for_health, count_impressions
from bigfair.jobs.forget.removal import Removal, write_without
from bigfair.signals.reports import stamps_of
from bigfair.store import Dataset, tables
from bigfair.store.dataset import DATA_FOLDERS, DATASET, MANIFEST, STAGING, manifests_in
from bigfair.store.location import Location
from bigfair.store.manifest import (
    SPLITS,
    Account,
    HealthCounts,
    Ingestion,
    Manifest,
    Part,
    Popularity,
    pack_stored,
    repacked,
)
from bigfair.store.ownership import Claim
from bigfair.store.tables import DataFile

# The files of a part that have a row for each impression, and for each sample.
_BY_IMPRESSION = ("impressions", "signals", "segments", "pages", "positions", "waits")
_BY_SAMPLE = ("samples", "sample_signals")


def forget_in_dataset(removal: Removal, held: Claim) -> None:
    root, files = removal.place, _manifest_files(removal.place)
    removal.enter_in_list()
    rewriter = _Rewriter(removal)
    needed = set[str]()
    for file in files:
        before = Manifest.read(file)
        after = rewriter.manifest(before)
        needed |= after.paths()
        if after != before:
            held.confirm()
            after.overwrite(file)
    # What killed and refused jobs left behind goes too, since it may hold anybody.
    folders = (*DATA_FOLDERS, STAGING, "staging")
    stored = [path for folder in folders for path in DATASET.own_files(root, folder)]
    held.confirm()
    DATASET.remove(root, [path for path in stored if path not in needed])
    DATASET.clear_partial_files(root)


def _manifest_files(root: Location) -> list[Location]:
    """None if the first build never ended. The current one comes first."""
    manifests = manifests_in(root)
    if not (root / MANIFEST).exists() and not manifests.numbers():
        return []
    current = Dataset.open(root).manifest
    manifests.mend_copy(current)
    # A killed job may have left a newer one that is not whole.
    numbers = [
        number
        for number in manifests.numbers()
        if number <= current.version or Manifest.read_if_whole(manifests.file(number))
    ]
    return [root / MANIFEST, *map(manifests.file, numbers)]


class _Rewriter:
    """Versions share most of their files, so it remembers what became of each."""

    def __init__(self, removal: Removal) -> None:
        self._removal, self._root = removal, removal.place
        self._parts: dict[Part, Part | None] = {}
        self._theirs = cache(self._find_theirs)
        self._file = cache(self._rewrite)
        self._pack = cache(partial(pack_stored, self._root))
        self._has_article: Array | None = None

    def manifest(self, before: Manifest) -> Manifest:
        parts = [kept for part in before.parts if (kept := self._part(part, before))]
        changes = {
            "parts": parts,
            "users": {name: n - self._users_in(before, name) for name, n in before.users.items()},
            "rejected_files": self._files(before.rejected_files, "rejected rows"),
            "ingestion": before.ingestion and self._ingestion(before.ingestion),
        }
        after = before.model_copy(update=changes)
        if after == before:
            return before
        if any(file.pack for part in before.parts for file in part.files()):
            after = repacked(after, self._pack)  # so that it names no pack with their rows
        marks = {
            "format_version": Manifest.NEWEST_FORMAT,
            "popularity": before.popularity and _restamped(before.popularity, before, after),
            "former_identities": _former_identities(self._root, before, after),
        }
        return after.model_copy(update=marks)

    def _part(self, part: Part, manifest: Manifest) -> Part | None:
        """None if nothing is left of it."""
        if not len(rows := self._theirs(part.impressions, "impressions")[0]):
            return part
        if part in self._parts:
            return self._parts[part]
        gone = tables.read_table(self._root, part.impressions).take(rows)
        lost = count_impressions(gone) | {"forgotten_impressions": -len(gone)}
        changes: dict[str, object] = {name: getattr(part, name) - n for name, n in lost.items()}
        if part.health:
            theirs = count_for_health(gone, self._articles(manifest))
            # An id may have had no article when the part was written, and have one by now.
            left = {name: max(count - getattr(theirs, name), 0) for name, count in part.health}
            changes["health"] = HealthCounts(**left)
        for names in (_BY_IMPRESSION, _BY_SAMPLE):
            for name in (name for name in names if getattr(part, name)):
                changes[name] = self._file(getattr(part, name), getattr(part, names[0]), names[0])
        self._parts[part] = part.model_copy(update=changes) if changes["impressions"] else None
        return self._parts[part]

    def _articles(self, manifest: Manifest) -> Array:
        """Whether each news index has one. A later version keeps all indexes, and so serves all."""
        if self._has_article is None or len(self._has_article) < sum(f.rows for f in manifest.news):
            titles = Dataset(self._root, manifest).read_news(["title"])["title"]
            self._has_article = titles.is_valid().to_numpy()
        return self._has_article

    def _users_in(self, manifest: Manifest, split: str) -> int:
        files = [part.impressions for part in manifest.parts if split in ("all", part.split)]
        return len({each for file in files for each in self._theirs(file, "impressions")[1]})

    def _ingestion(self, before: Ingestion) -> Ingestion:
        def account(own: Account) -> Account:
            files = self._files(own.rejected_files, "rejected rows")
            return own.model_copy(update={"rejected_files": files})

        sources = {
            key: source.model_copy(update={"account": account(source.account)})
            for key, source in before.sources.items()
        }
        changes = {
            "sources": sources,
            "days": {day: account(own) for day, own in before.days.items()},
            "histories": self._files(before.histories, "histories"),
            "open_events": self._files(before.open_events, "events of open days"),
            "merges": self._files(before.merges, "merges"),
        }
        return before.model_copy(update=changes)

    def _files(self, files: Iterable[DataFile], name: str) -> list[DataFile]:
        return [after for file in files if (after := self._file(file, file, name))]

    def _rewrite(self, file: DataFile, owner: DataFile, name: str) -> DataFile | None:
        """`owner` says whose each row is."""
        return write_without(self._root, file, self._theirs(owner, name)[0])

    def _find_theirs(self, file: DataFile, name: str) -> tuple[Array, set[str]]:
        """The rows to remove, and whose they are. They are counted under this name."""
        if file.folder == "rejected":
            contents = tables.read_table(self._root, file, ["content"])[0]
            rows = np.flatnonzero(self._removal.forgotten.named_in(contents))
            self._removal.counts[name] += len(rows)
            return rows, set()
        user_ids = tables.read_table(self._root, file, ["user_id"])[0]
        rows = np.flatnonzero(self._removal.rows_among(user_ids, name))
        return rows, set(user_ids.take(rows).to_pylist())


def _restamped(popularity: Popularity, before: Manifest, after: Manifest) -> Popularity:
    """The totals stay, so the next night must not take the new files for a changed past."""
    delay, weights = popularity.delay_seconds, popularity.view_weights
    old, new = (stamps_of(each.parts, delay, weights) for each in (before, after))
    last = max((part.day_number for part in after.parts), default=0)
    days = {day: entry for day, entry in popularity.days.items() if day <= last}
    for day in days.keys() & new.keys():
        if days[day].stamp == old.get(day):
            days[day] = days[day].model_copy(update={"stamp": new[day]})
    return popularity.model_copy(update={"days": days})


def _former_identities(root: Location, before: Manifest, after: Manifest) -> dict[str, str]:
    old, new = Dataset(root, before), Dataset(root, after)
    asked_for = [SPLITS, *((split,) for split in SPLITS)]
    pairs = ((new.content_digest(*splits), old.identity(*splits)) for splits in asked_for)
    return {digest: identity for digest, identity in pairs if digest != identity}
