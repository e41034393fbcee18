"""The rule for every write, and the lock that leaves a folder one writer.

A command replaces or deletes only what bigfair wrote for that purpose, and never its own input,
also through a link. Each of the three kinds of output shows in its own way what is bigfair's:

- in a folder of one kind, such as a dataset, by the paths that such a folder has;
- among a user's files, as a report lies, by a list of digests;
- a single file, by what it holds.
"""

import fcntl
import hashlib
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, GateError, InputError
from bigfair.store.documents import Document, Versions
from bigfair.store.forgotten import FORGOTTEN_FILE
from bigfair.store.location import PARTIAL_ENDING, Location, Place

Inputs = Iterable[Place | None]

LOCK_FILE = ".bigfair.lock"


@dataclass(frozen=True)
class Claim:
    """The right to write a folder. A killed holder leaves nothing to clean up."""

    folder: Location
    token: bytes

    def confirm(self) -> None:
        """Call before publishing anything.

        Object stores have no locks that end with their holder. There the newest job takes the
        folder over, and an older one that still lives stops here.
        """
        if not self.folder.on_disk and (self.folder / LOCK_FILE).read() != self.token:
            raise BigfairError(f"another job has taken over {self.folder}, so this one stops.")


@contextmanager
def locked(folder: Location, kind: str, wait: bool = False) -> Iterator[Claim]:
    """The lock's file stays, and says what kind of folder was begun."""
    held = Claim(folder, f"{uuid.uuid4().hex} {kind}".encode())
    if not folder.on_disk:
        (folder / LOCK_FILE).write(held.token)
    with _locked_on_disk(folder.on_disk, kind, wait) if folder.on_disk else nullcontext():
        yield held


def was_begun_as(folder: Location, kind: str) -> bool:
    """Release 4d18641's locks name no kind, and pass for any."""
    return kind_begun(folder) in ("", kind)


def kind_begun(folder: Location) -> str | None:
    file = folder / LOCK_FILE
    return file.read().partition(b" ")[2].decode(errors="replace") if file.is_file() else None


@contextmanager
def _locked_on_disk(folder: Path, kind: str, wait: bool) -> Iterator[None]:
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / LOCK_FILE, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
        raise InputError(
            f"cannot write {folder}: {error.strerror}. Mend that, or choose another folder."
        ) from error
    with os.fdopen(descriptor, "w") as file:
        try:
            # The kernel drops this lock when its holder dies, however it dies.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise InputError(
                    f"another job is writing {folder}. Wait for it, or choose another folder."
                ) from None
            note(f"Waiting for the job that is writing {folder}")
            fcntl.flock(file, fcntl.LOCK_EX)
        file.write(f"local {kind}")
        file.truncate()
        try:
            yield
        except (InputError, GateError):
            # A refused job leaves nothing behind.
            if [path.name for path in folder.iterdir()] == [LOCK_FILE]:
                (folder / LOCK_FILE).unlink()
                if is_new:
                    folder.rmdir()
            raise


@dataclass(frozen=True)
class FolderKind:
    """A kind of folder that one command fills. Users may keep files of other names in it."""

    name: str
    paths: tuple[str, ...]  # a regular expression for each kind of file that bigfair puts there
    is_one: Callable[[Location], bool]

    def wrote(self, path: str) -> bool:
        return any(re.fullmatch(f"({each})({PARTIAL_ENDING})?", path) for each in self.paths)

    def holds(self, root: Location, file: Location) -> bool:
        path = file.resolved().below(root.resolved())
        return path is not None and self.wrote(path)

    @contextmanager
    def claim(self, root: Location, inputs: Inputs = ()) -> Iterator[Claim]:
        """The right to write a folder that is new, empty, of this kind, or begun as one."""
        if root.is_file():
            raise InputError(f"{root} is a file. Give --out a new or empty folder.")
        if not self.is_one(root) and (foreign := self._first_foreign(root)):
            raise InputError(
                f"{root} is not a {self.name}, and holds other files (such as {foreign}).\n"
                "Give --out a new or empty folder."
            )
        for source in _resolved(inputs):
            if source == root.resolved() or self.holds(root, source):
                raise _is_input(source)
        with locked(root, self.name) as held:
            yield held

    def own_files(self, root: Location, folder: str = "") -> list[str]:
        """Paths from `root`. What lies behind a link may be another folder's, so it is left out."""
        links = [path for path in _folders_down_to(folder) if (root / path).is_link()]
        if links:
            warn(f"{root / links[0]} is a link, so nothing behind it is removed.")
            return []
        paths = files_in(root, folder)
        return [path for path in paths if self.wrote(path) and not (root / path).is_link()]

    def remove(self, root: Location, paths: Iterable[str]) -> None:
        """Remove these of `own_files`, and the folders that are then empty."""
        folders: set[str] = set()
        for path in paths:
            (root / path).remove()
            folders.update(_folders_down_to(path)[:-1])
        for folder in sorted(folders, reverse=True):
            (root / folder).remove_if_empty()

    def clear(self, root: Location, folder: str = "") -> None:
        self.remove(root, self.own_files(root, folder))
        if folder:
            (root / folder).remove_if_empty()

    def clear_partial_files(self, root: Location) -> None:
        """What a killed writer left. Only the holder of the folder's claim may."""
        partial = re.compile(f"{PARTIAL_ENDING}$")
        self.remove(root, filter(partial.search, self.own_files(root)))

    def _first_foreign(self, root: Location) -> str | None:
        if was_begun_as(root, self.name):
            others = sorted(set(files_in(root, "")) - set(self.own_files(root)))
        else:  # A list of forgotten readers is copied into a new folder to keep them out of it.
            others = [name for name in root.names() if name != FORGOTTEN_FILE]
        return next((path for path in others if "/." not in f"/{path}"), None)  # that is not hidden


def files_in(root: Location, folder: str) -> list[str]:
    """Paths from `root`. A link counts as a file, and is not followed."""
    if not (top := root.local):
        files = (root / folder if folder else root).files()
        return [str(PurePosixPath(folder, path)) for path in files]
    found = []
    for place, folders, files in os.walk(top / folder):
        links = [name for name in folders if Path(place, name).is_symlink()]
        found += [Path(place, name).relative_to(top).as_posix() for name in files + links]
    return sorted(found)


def _folders_down_to(path: str) -> list[str]:
    parts = PurePosixPath(path).parts
    return ["/".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


class _Digests(Document):
    files: dict[str, list[str]]  # While a file is being replaced, it may have either of two.


@dataclass(frozen=True)
class SharedFolder:
    """Where bigfair's files lie among a user's, under names that anyone might choose."""

    root: Location
    purpose: str
    unlisted: Callable[[Location], Collection[str]]  # what releases that kept no list wrote there

    def refuse_taken(self, names: Iterable[str], inputs: Inputs = ()) -> None:
        if self.root.is_file():
            raise InputError(f"{self.root} is a file. Give --out a folder for the {self.purpose}.")
        own, sources = self._own(), _resolved(inputs)
        for name in names:
            if (self.root / name).resolved() in sources:
                raise _is_input(self.root / name)
            if name not in own and (self.root / name).exists():
                raise _is_foreign(self.root / name, f"a {self.purpose}")

    def replace(self, files: Mapping[str, bytes]) -> None:
        """Put these in the place of all earlier ones. A folder that has the last has them all."""
        self.refuse_taken(files)
        earlier = self._own()
        fresh = {name: [_digest(content)] for name, content in files.items()}
        either = {name: earlier.get(name, []) + fresh.get(name, []) for name in earlier | fresh}
        self._list.publish_and_forget(_Digests(files=either))
        for name in earlier:
            if name not in files or name == list(files)[-1]:
                (self.root / name).remove()
        for name, content in files.items():
            (self.root / name).write(content)
        self._list.publish_and_forget(_Digests(files=fresh))

    def owns(self, name: str) -> bool:
        return name in self._own()

    @contextmanager
    def amending(self, name: str, content: bytes) -> Iterator[None]:
        """Within it one of the files may be given this content. It stays bigfair's after a kill."""
        own, fresh = self._own(), [_digest(content)]
        self._list.publish_and_forget(_Digests(files=own | {name: own[name] + fresh}))
        yield
        self._list.publish_and_forget(_Digests(files=own | {name: fresh}))

    @property
    def _list(self) -> Versions[_Digests]:
        return Versions(self.root / f".bigfair-{self.purpose}", "files.json", _Digests)

    def _own(self) -> dict[str, list[str]]:
        """The files that are still as bigfair wrote them, or as a killed upload leaves one."""
        listed, own = self._list.current(), {}
        for name in listed.files if listed else self.unlisted(self.root):
            file = self.root / name
            if "/" not in name and file.is_file() and not file.is_link():
                digest = _digest(file.read())
                if not listed or digest in listed.files[name] or not file.size():
                    own[name] = [digest]
        return own


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def replaceable_file(
    out: Place, purpose: str, is_own: Callable[[Location], bool], inputs: Inputs = ()
) -> Location:
    """Where to write a single file: through `out`, if that is a link."""
    file = Location.of(out)
    if file.resolved() in _resolved(inputs):
        raise _is_input(file)
    file = file.resolved() if file.is_link() else file
    is_cut_off = not file.local and file.is_file() and not file.size()  # as Azure leaves an upload
    if file.exists() and not is_cut_off:
        with suppress(Exception):  # Whatever fails to be read as ours is not ours.
            if is_own(file):
                return file
        raise _is_foreign(file, purpose)
    return file


def _resolved(inputs: Inputs) -> set[Location]:
    return {Location.of(each).resolved() for each in inputs if each}


def _is_input(place: Location) -> InputError:
    return InputError(f"{place} is this command's input, and its output too. Choose another --out.")


def _is_foreign(file: Location, purpose: str) -> InputError:
    return InputError(
        f"{file} would be replaced, but is not as bigfair wrote it for {purpose}.\n"
        "Choose another --out, or move that file away."
    )
