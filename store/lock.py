"""One writer per dataset or run, with nothing to clean up after a killed one."""

import fcntl
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bigfair.core.errors import BigfairError, InputError
from bigfair.store.location import Location

LOCK_FILE = ".bigfair.lock"


@dataclass(frozen=True)
class Claim:
    folder: Location
    token: bytes

    def confirm(self) -> None:
        """Call before publishing anything.

        Object stores have no locks that end with their holder. There the newest job takes the
        folder over, and an older one that still lives stops here.
        """
        if not self.folder.local and (self.folder / LOCK_FILE).read() != self.token:
            raise BigfairError(f"another job has taken over {self.folder}, so this one stops.")


@contextmanager
def claim(folder: Location) -> Iterator[Claim]:
    held = Claim(folder, uuid.uuid4().hex.encode())
    if folder.local:
        with _locked(folder.local):
            yield held
    else:
        (folder / LOCK_FILE).write(held.token)
        yield held


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / LOCK_FILE).open("a")
    except OSError as error:
        raise InputError(
            f"cannot write {folder}: {error.strerror}. Choose another --out."
        ) from error
    with file:
        try:
            # The kernel drops this lock when its holder dies, however it dies.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another job is writing {folder}. Wait for it, or choose another --out."
            ) from None
        try:
            yield
        except InputError:
            # A refused job leaves nothing behind.
            if [path.name for path in folder.iterdir()] == [LOCK_FILE]:
                (folder / LOCK_FILE).unlink()
                folder.rmdir()
            raise


def refuse_foreign(folder: Location, own_names: Collection[str], kind: str) -> None:
    """Jobs replace and prune what is in their folder, so it must not hold anything else."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give --out a new or empty folder.")
    names = [name for name in folder.names() if not name.endswith(".partial")]
    ours = own_names if LOCK_FILE in names else ()
    if foreign := [name for name in names if name not in ours and not name.startswith(".")]:
        raise InputError(
            f"{folder} is not a {kind}, and holds other files (such as {foreign[0]}).\n"
            "Give --out a new or empty folder."
        )
