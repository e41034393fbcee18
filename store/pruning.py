"""Removing a dataset's old versions, and the files that only they needed."""

from dataclasses import dataclass

from bigfair.store.dataset import DATA_FOLDERS, VERSIONS, Dataset
from bigfair.store.location import Place
from bigfair.store.lock import claim
from bigfair.store.manifest import Manifest


@dataclass(frozen=True)
class Pruned:
    versions: int
    files: int
    size: int


def prune(place: Place, keep: int) -> Pruned:
    """Keep the newest `keep` versions. What killed jobs left behind goes too."""
    location = Dataset.open(place).location
    with claim(location) as held:
        current = Dataset.open(location).manifest
        needed, versions = current.paths(), 0
        # Manifests go first, so that no version is ever left with part of its files.
        for name in (location / VERSIONS).names():
            number, file = name.removesuffix(".json"), location / VERSIONS / name
            if number.isdecimal() and 0 <= current.version - int(number) < keep:
                needed |= Manifest.read(file).paths()
            else:
                file.remove()
                versions += 1
        stored = [
            f"{folder}/{name}" for folder in DATA_FOLDERS for name in (location / folder).files()
        ]
        unused = [location / path for path in stored if path not in needed]
        size = sum(file.size() for file in unused)
        for file in unused:
            held.confirm()
            file.remove()
    return Pruned(versions, len(unused), size)
