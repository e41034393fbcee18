"""Forgetting in an exported model, which holds readers only if it has user vectors."""

from bigfair.core.hashing import digest_of
from bigfair.forget.in_place import overwrite
from bigfair.forget.removal import Removal
from bigfair.forget.user_vectors import UserVectors, remove_unused_maps
from bigfair.store.lock import Claim
from bigfair.store.model import MODEL, MODEL_FILE, WEIGHTS_FILE, ModelRecord


def forget_in_model(removal: Removal, held: Claim) -> None:
    root = removal.place
    MODEL.clear_partial_files(root)
    if not (root / MODEL_FILE).exists():  # A killed export, which starts again from nothing.
        MODEL.remove(root, [WEIGHTS_FILE, *MODEL.own_files(root, "maps")])
        return
    record = ModelRecord.read(root / MODEL_FILE)
    if vectors := UserVectors.find(removal, record.maps):
        before = (root / WEIGHTS_FILE).read()
        after = vectors.zeroed_in(before, root / WEIGHTS_FILE)
        # The map changes last, so that after a kill it still says which vectors are theirs.
        record = _with_weights(record, digest_of(before), digest_of(after))
        held.confirm()
        overwrite(root / MODEL_FILE, record)
        overwrite(root / WEIGHTS_FILE, after)
        record = _with_maps(record, vectors, removal)
        overwrite(root / MODEL_FILE, record)
    remove_unused_maps(root, MODEL, record.maps)


def _with_weights(record: ModelRecord, before: str, after: str) -> ModelRecord:
    """A digest that did not fit the old weights is kept, so that damage never passes for sound."""

    def renewed(digests: dict[str, str]) -> dict[str, str]:
        return {name: after if digest == before else digest for name, digest in digests.items()}

    # Its source changes as its run's checkpoint does, so the two still belong together.
    stamp = record.stamp or record.identity
    changes = {"source": renewed(record.source), "digests": renewed(record.digests), "stamp": stamp}
    return record.model_copy(update=changes)


def _with_maps(record: ModelRecord, vectors: UserVectors, removal: Removal) -> ModelRecord:
    digests = dict(record.digests)
    for name, file in vectors.maps.items():
        if file != record.maps[name] and record.maps[name].path in digests:
            del digests[record.maps[name].path]
            digests[file.path] = digest_of((removal.place / file.path).read())
    return record.model_copy(update={"maps": vectors.maps, "digests": digests})
