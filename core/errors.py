"""The errors that reach a user as one message and an exit status, with no traceback."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from bigfair.core.uris import without_secrets


class BigfairError(Exception):
    """A failure with a known cause. The message names the place, the cause and the remedy."""

    exit_status = 1

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(without_secrets(message))
        self.result = result  # what was measured, if it is a gate or a check that stops the work


class InputError(BigfairError):
    """A file, a setting or the environment is not what the command needs."""

    exit_status = 2


class GateError(BigfairError):
    """A measured figure is beyond the limit that the user set."""

    exit_status = 3


def error_of_status(status: int) -> type[BigfairError]:
    """The kind that a child bigfair has ended with. It has printed the cause itself."""
    return {kind.exit_status: kind for kind in (InputError, GateError)}.get(status, BigfairError)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    return "".join(f"Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))


def unreadable(file: object, cause: object) -> InputError:
    return InputError(f"{file} is missing or damaged ({cause}).\nCopy it again, or rebuild it.")


def utf8_path(path: str) -> str:
    """Arrow, JSON and the tokenizers take no other."""
    if any("\ud800" <= character <= "\udfff" for character in path):
        raise InputError(f"{path}: this name is not UTF-8. Rename it.")
    return path


def refuse_changes(
    output: object, stored: Mapping[str, object], given: Mapping[str, object]
) -> None:
    """Keep one output from mixing work that was done under different settings."""
    changes = [
        f"  {name}: was {stored.get(name)!r}, now {given.get(name)!r}"
        for name in {**stored, **given}
        if stored.get(name) != given.get(name)
    ]
    if changes:
        listed = "\n".join(changes)
        raise InputError(
            f"{output} was made with other settings:\n{listed}\n"
            "Repeat those settings, or choose another --out."
        )
