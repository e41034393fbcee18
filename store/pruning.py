"""Removing a dataset's old versions, and the files that only they needed."""

from dataclasses import dataclass

from bigfair.store.dataset import DATA_FOLDERS, DATASET, Dataset, manifests_in
from bigfair.store.location import Place
from bigfair.store.manifest import Manifest


@dataclass(frozen=True)
class Pruned:
    versions: int
    files: int
    size: int


def prune(place: Place, keep: int) -> Pruned:
    """Keep the newest `keep` versions. What killed and refused jobs left behind goes too."""
    location = Dataset.open(place).location
    with DATASET.claim(location) as held:
        current = Dataset.open(location).manifest
        manifests = manifests_in(location)
        manifests.mend_copy(current)
        Dataset(location, current).require_intact()  # or an older one may be the last that is
        kept = [number for number in manifests.numbers() if number <= current.version][:keep]
        needed = current.paths()
        for number in kept:
            needed |= Manifest.read(manifests.file(number)).paths()

        # Manifests go first, so that no version is ever left with part of its files.
        old = [number for number in manifests.numbers() if number not in kept]
        for number in old:
            held.confirm()
            manifests.file(number).remove()
        stored = [path for folder in DATA_FOLDERS for path in DATASET.own_files(location, folder)]
        unused = [path for path in stored if path not in needed]
        size = sum((location / path).size() for path in unused)
        for path in unused:
            held.confirm()
            DATASET.remove(location, [path])
    return Pruned(len(old), len(unused), size)
