"""Writes the reference of commands and settings from their declarations. `make docs` runs it."""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path

from typer.main import get_command

from bigfair import api, cli
from bigfair.core.options import FileSetting, fields_of
from bigfair.train.presets import PRESETS
from bigfair.train.settings import OPERATIONAL, SETTING_NAMES, TrainSettings

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- `make docs` writes this page from the code. Change the code, and not this file. -->"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |" for line in lines
    )


def prose(text: str) -> str:
    """Flags as code, which also keeps a typographer from joining their hyphens."""
    return re.sub(r"`[^`]*`|(?<!\w)(--[\w-]*\w)", lambda m: f"`{m[1]}`" if m[1] else m[0], text)


def default_of(value: object) -> str:
    return "" if value is None or value is False or value in ([], {}) else f"`{value}`"


def commands(words: str, command) -> Iterator[str]:
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{words} {name}", inner)
    if hasattr(command, "commands"):
        return
    rows, usage = [], [words]
    is_train = words == "bigfair train"
    for each in command.params:
        is_argument = each.param_type_name == "argument"
        if getattr(each, "hidden", False) or (is_train and each.name in SETTING_NAMES):
            continue
        flags = [] if is_argument else [" / ".join(each.opts + each.secondary_opts)]
        written = " ".join(filter(None, [*flags, each.metavar]))
        usage += [written] if is_argument or each.required else []
        meaning = prose(each.help) + (f" Also `${each.envvar}`." if each.envvar else "")
        rows.append(
            [f"`{written}`", "required" if each.required else default_of(each.default), meaning]
        )
    yield f"## {words}"
    yield f"```text\n{' '.join(usage)}\n```"
    yield prose(command.help)
    if function := getattr(api, "_".join(words.split()[1:]), None):
        example = inspect.cleandoc("\n" + function.__doc__.partition("Example:\n")[2])
        yield f"```python\n{example}\n```"
    yield table(["Option", "Default", "Meaning"], rows)
    if is_train:
        yield "[Training settings](settings.md) lists its other flags."


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "Each command but `demo` and `serve` is also a function of `bigfair.api`. It takes the "
        "options as keywords, so `--test-days 1` is `test_days=1`. An option that repeats takes "
        "one value or a list there."
    )
    yield from commands("bigfair", get_command(cli.app))


def settings_page() -> Iterator[str]:
    yield "# Training settings"
    yield '```toml\npreset = "laptop"\nlr = 3e-4\nclip_norm = 0.5\n```'
    yield (
        "Give such a file to `bigfair train --config FILE.toml`. A flag overrides the file, and the "
        "file overrides [the preset](#presets). Every setting is also a keyword of `api.train`. "
        "The defaults are the paper's."
    )
    changeable = ", ".join(f"`{name}`" for name in OPERATIONAL)
    yield (
        f"A run that resumes may change only these: {changeable}. "
        "One that began with the precision `auto` may also name a precision."
    )
    for group in TrainSettings.__mro__:
        own = inspect.get_annotations(group)
        rows = [
            [
                f"`{each.name}`",
                "" if isinstance(each.option, FileSetting) else f"`{each.flag}`",
                default_of(each.default),
                prose(each.option.help),
            ]
            for each in fields_of(TrainSettings)
            if each.name in own
        ]
        if rows:
            yield f"## {group.__doc__.rstrip('.')}"
            yield table(["Setting", "Flag", "Default", "Meaning"], rows)
    yield "## Presets"
    yield "A preset changes these settings, in one way for PLM-NR and in another for the small models."
    rows = [
        [f"`{name}`", *(changes_of(forms[kind]) for kind in ("backbone", "words"))]
        for name, forms in PRESETS.items()
    ]
    yield table(["Preset", "With a backbone", "NAML, LSTUR and NRMS"], rows)


def changes_of(settings: dict[str, object]) -> str:
    return (
        ", ".join(f"`{name} = {json.dumps(value)}`" for name, value in settings.items()) or "None"
    )


def pages() -> dict[Path, str]:
    parts = {"commands.md": commands_page(), "settings.md": settings_page()}
    return {FOLDER / name: "\n\n".join([next(p), NOTICE, *p]) + "\n" for name, p in parts.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text)
