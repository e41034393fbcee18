"""A command's options are declared once, as the fields of a dataclass.

    @dataclass(frozen=True)
    class PruneOptions(Options):
        dataset: Annotated[PathOrUri, Argument("A dataset's folder or URI.", "DATASET")]
        keep: Annotated[int, Option("The newest versions to keep.", ge=1)]

    @command(PruneOptions, show=_print_pruned)
    def etl_prune(options: PruneOptions) -> Pruned: ...

The function then takes those fields as its parameters, and `command_line.py` makes flags of them.
This module must import quickly. pydantic does not check the values, as it passes any `Iterable`
without a look at its items.
"""

import inspect
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from datetime import date
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

from bigfair.core.errors import InputError, did_you_mean

Parameters = ParamSpec("Parameters")
Declared = TypeVar("Declared", bound="Options")
Result = TypeVar("Result")

_BOUNDS = {
    "ge": "greater than or equal to",
    "gt": "greater than",
    "le": "less than or equal to",
    "lt": "less than",
}
_TYPE_NAMES: dict[object, str] = {
    bool: "true or false",
    int: "a valid integer",
    float: "a valid number",
    str: "text",
    os.PathLike: "a path",
    Iterable: "a list of such values",
    list: "a list of texts",
    Mapping: "a mapping",
    dict: "a table of numbers",
}


@dataclass(frozen=True)
class Option:
    """What an option means and may be. On the command line it is `--its-name VALUE`."""

    help: str
    metavar: str | None = None  # by default N for an integer, and X for another number
    _: KW_ONLY
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    convert: Callable[[Any], object] | None = None  # first, and its ValueError states the rule
    # For the command line alone:
    repeats: bool = False
    parse: Callable[[Any], object] | None = None  # from its text, or texts, to the Python value
    flags: tuple[str, ...] = ()
    envvar: str | None = None


class Argument(Option):
    """The command line takes it by its place."""


class Switch(Option):
    """It has `--no-its-name` too, since a preset or a file may have turned it on."""


class FileSetting(Option):
    """It has no flag. A file or a Python caller sets it."""


class OptionError(InputError):
    """It keeps the option's name apart, since a flag and a file's key spell that differently."""

    def __init__(self, name: str, complaint: str = "") -> None:
        super().__init__(f"{name} {complaint}".strip())
        self.name, self.complaint = name, complaint


@dataclass(frozen=True)
class Field:
    name: str
    type: Any
    option: Option
    default: Any  # `inspect.Parameter.empty` if it is required
    is_positional: bool

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def parameter(self) -> inspect.Parameter:
        kinds = inspect.Parameter
        kind = kinds.POSITIONAL_OR_KEYWORD if self.is_positional else kinds.KEYWORD_ONLY
        return inspect.Parameter(self.name, kind, default=self.default, annotation=self.type)

    @property
    def takes_none(self) -> bool:
        return self.default is None or NoneType in get_args(self.type)

    @property
    def plain_type(self) -> type:
        """bool, int or float if it is one of those alone, and otherwise str."""
        first, *others = _alternatives(self.type)
        return first if first in (bool, int, float) and not others else str

    def checked(self, given: object) -> object:
        if given is None and self.takes_none:
            return None
        try:
            value = self._as_declared(self.option.convert(given) if self.option.convert else given)
            if not _fits(value, self.type):
                raise ValueError(
                    f"should be {' or '.join(map(_name_of, _alternatives(self.type)))}"
                )
            for relation, words in _BOUNDS.items():
                bound = getattr(self.option, relation)
                if bound is not None and not getattr(operator, relation)(value, bound):
                    raise ValueError(f"should be {words} {bound:,}")
        except ValueError as rule:
            complaint = f"{rule}, but is {given!r:.80}. {self.option.help}"
            raise OptionError(self.name, complaint) from None
        except TypeError:  # It only looked like a list, as an array with no dimension does.
            raise OptionError(self.name, f"cannot be {given!r:.80}.") from None
        return value

    def _as_declared(self, value: Any) -> object:
        """A path stands for its text, a generator for its list, and NumPy's numbers for Python's."""
        if self.type is Any:
            return value
        if isinstance(value, os.PathLike) and not _fits(value, self.type):
            return os.fspath(value)
        if isinstance(value, Iterator):
            return list(value)
        if self.plain_type is str:
            return getattr(value, "uri", value)  # A dataset's `location` has one.
        number = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(number, int | float) or isinstance(number, bool):
            return number
        if not abs(number) <= sys.float_info.max:
            raise ValueError("should be a finite number")
        return plain if (plain := self.plain_type(number)) == number else number


@dataclass(frozen=True)
class Options:
    """Each field is `Annotated[TYPE, Option(...)]`, and its value is checked against both."""

    NOUN: ClassVar[str] = "option"

    def __post_init__(self) -> None:
        for field in fields_of(type(self)):
            object.__setattr__(self, field.name, field.checked(getattr(self, field.name)))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From values by name, where None stands for the default unless the type allows it."""
        known = {field.name: field for field in fields_of(cls)}
        for name in given.keys() - known:
            hint = did_you_mean(name, known) or "The manual's reference lists them."
            raise InputError(f"there is no {cls.NOUN} {name}. {hint}")
        for name, field in known.items():
            if field.is_required and given.get(name) is None:
                raise OptionError(name, f"is missing. {field.option.help}")
        return cls(**{n: v for n, v in given.items() if v is not None or known[n].takes_none})


def fields_of(options: type[Options]) -> tuple[Field, ...]:
    """The positional ones, then the class's own, then those of its bases."""
    owners = [name for each in options.__mro__ for name in inspect.get_annotations(each)]
    found = []
    for each in sorted(fields(options), key=lambda one: (one.kw_only, owners.index(one.name))):
        kind, option = get_args(each.type)
        default = each.default if each.default_factory is MISSING else each.default_factory()
        default = inspect.Parameter.empty if default is MISSING else default
        found.append(Field(each.name, kind, option, default, not each.kw_only))
    return tuple(found)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _alternatives(kind: Any) -> list[Any]:
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return [each for each in members if each is not NoneType]


def _fits(value: Any, kind: Any) -> bool:
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        return any(_fits(value, each) for each in _alternatives(kind))
    if origin is Literal:
        return isinstance(value, str) and value in inner
    if origin in (int, float):
        return isinstance(value, int | origin) and not isinstance(value, bool)
    if origin is not Any and not isinstance(value, origin):
        return False
    if origin in (Mapping, dict):
        return all(_fits(each, inner[1]) for each in value.values())
    if origin in (Iterable, list):
        return not isinstance(value, str | bytes) and all(_fits(one, inner[0]) for one in value)
    return True


def _name_of(kind: Any) -> str:
    if (origin := get_origin(kind) or kind) is Literal:
        return " or ".join(map(repr, get_args(kind)))
    return _TYPE_NAMES.get(origin, f"a {origin.__name__}")


@dataclass(frozen=True)
class Command:
    options: type[Options]
    run: Callable[[Any], Any]
    show: Callable[[Any, Any], None] | None  # prints a result. It also gets the options.
    show_json: Callable[[Any, Any], None] | None

    @property
    def summary(self) -> str:
        """Its docstring, less the sections that are about Python."""
        return re.split(r"\n\w+:\n", inspect.getdoc(self.run) or "")[0].strip()


def command(
    options: Callable[Parameters, Declared],
    show: Callable[[Any, Any], None] | None = None,
    show_json: Callable[[Any, Any], None] | None = None,
) -> Callable[[Callable[[Declared], Result]], Callable[Parameters, Result]]:
    """Turn a function of one `Options` into a function of its fields."""
    assert isinstance(options, type) and issubclass(options, Options)

    def decorate(run: Callable[[Declared], Result]) -> Callable[Parameters, Result]:
        declared = Command(options, run, show, show_json)
        all_fields = fields_of(options)

        @wraps(run, assigned=("__module__", "__name__", "__qualname__"))
        def function(*positional: Any, **named: Any) -> Any:
            given = _by_name(run.__name__, all_fields, positional)
            for name in given.keys() & named.keys():
                raise OptionError(name, "is given twice.")
            return declared.run(declared.options.of(given | named))

        arguments = "".join(f"\n    {each.name}: {each.option.help}" for each in all_fields)
        sections = (inspect.getdoc(run) or "").removeprefix(declared.summary).strip()
        function.__doc__ = f"{declared.summary}\n\nArgs:{arguments}\n\n{sections}".strip()
        signature = inspect.signature(run).replace(parameters=[f.parameter for f in all_fields])
        vars(function).update(command=declared, __signature__=signature)
        return function

    return decorate


def command_of(function: Callable[..., object]) -> Command:
    declared: Command = vars(function)["command"]
    return declared


def _by_name(function: str, declared: Iterable[Field], values: tuple[Any, ...]) -> dict[str, Any]:
    """A last field that repeats also takes the values after its own, as in `evaluate(old, new)`."""
    places = [each for each in declared if each.is_positional]
    if len(values) > len(places):
        if not (places and places[-1].option.repeats):
            raise InputError(
                f"{function} takes {len(places)} values by their place, and was given "
                f"{len(values)}. Give the others by keyword."
            )
        first, *more = values[len(places) - 1 :]
        several = [*first, *more] if isinstance(first, list | tuple) else [first, *more]
        values = (*values[: len(places) - 1], several)
    return {each.name: value for each, value in zip(places, values, strict=False)}


# What follows is what users type for several commands.

PathOrUri: TypeAlias = str | os.PathLike[str]
OneOrMany: TypeAlias = PathOrUri | Iterable[PathOrUri] | None
Values: TypeAlias = str | Iterable[object] | None  # of a table's cells, so perhaps numbers
ColumnMap: TypeAlias = str | Iterable[str] | Mapping[str, str | float | Iterable[str]] | None


def listed(values: OneOrMany | Values) -> list[str]:
    """The texts of an option that takes one value, several or none."""
    if values is None:
        return []
    several = [values] if isinstance(values, str | os.PathLike) else values
    return [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in several]


def plain_name(name: str) -> str:
    """A name with its spelling evened out: `User ID` and `user_id` are the same."""
    return re.sub(r"[\W_]", "", name).casefold()


def paths(values: OneOrMany) -> list[Path]:
    return [Path(each) for each in listed(values)]


def column_pairs(columns: ColumnMap) -> list[str]:
    """As `--column` takes them."""
    if not isinstance(columns, Mapping):
        return listed(columns)
    several = {role: n if isinstance(n, Iterable) else str(n) for role, n in columns.items()}
    return [f"{role}={name}" for role, names in several.items() for name in listed(names)]


DatasetArgument = Annotated[PathOrUri, Argument("A dataset's folder or URI.", "DATASET")]
RunArgument = Annotated[PathOrUri, Argument("A run's folder or URI.", "RUN")]
OtherDataset = Annotated[
    PathOrUri | None, Option("Use this dataset, not the run's own.", "DATASET")
]
Split = Annotated[str, Option("train, valid or test.", "NAME")]
Columns = Annotated[ColumnMap, Option("Your name for a role's column.", "ROLE=NAME", repeats=True)]
Plugins = Annotated[
    OneOrMany,
    Option("Run this file, which adds models, loss terms or students.", "FILE.py", repeats=True),
]
Master = Annotated[
    str | None, Option("Spark's master. By default spark-submit's, or this machine.", "URL")
]
MaxRejected = Annotated[
    float, Option("The share of an input's rows that may be malformed.", ge=0, le=1)
]
ReportFolder = Annotated[PathOrUri | None, Option("Also write a report there.", "REPORT_DIR")]
ColdThreshold = Annotated[
    int | None, Option("A cold user's most clicks. By default the dataset's, or 5.", ge=0, le=10**9)
]


USUAL_VIEW_GAP = 2.0


def _known_encoding(name: object) -> object:
    try:
        "a".encode(str(name)).decode(str(name), "replace")
    except (LookupError, ValueError):
        raise ValueError("should name a text encoding, such as utf-16 or cp1252") from None
    return name


@dataclass(frozen=True, kw_only=True)
class EventLogOptions(Options):
    """How an event log is read."""

    column: Columns = None
    view_event: Annotated[
        Values, Option("A value of the role event that means a view.", "VALUE", repeats=True)
    ] = None
    click_event: Annotated[
        Values, Option("A value of the role event that means a click.", "VALUE", repeats=True)
    ] = None
    since: Annotated[
        date | str | None,
        Option("Events before this UTC day feed histories only.", "DATE", convert=str),
    ] = None
    until: Annotated[
        date | str | None, Option("Leave out this UTC day and all later.", "DATE", convert=str)
    ] = None
    anonymous: Annotated[
        Values, Option("A user id that stands for logged-out readers.", "VALUE", repeats=True)
    ] = None
    time_format: Annotated[str | None, Option("s, ms, us, ns or a strptime pattern.", "FORMAT")] = (
        None
    )
    encoding: Annotated[
        str, Option("The encoding of all text tables.", "NAME", convert=_known_encoding)
    ] = "utf-8"
    view_gap: Annotated[
        float | None,
        Option(
            "With no impression ids, a user's views at most this far apart are one impression. "
            f"By default {USUAL_VIEW_GAP:g}, or what a dataset was built with.",
            "SECONDS",
            ge=0,
            le=600,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(Options):
    """Which checkpoint a run stands for."""

    checkpoint: Annotated[int | None, Option("By default the selected one.", "STEP")] = None
    max_heavy_loss: Annotated[
        float | None,
        Option(
            "Select the checkpoint that is best for cold users on validation, of those that cost "
            "heavy users at most this much AUC. A fraction: 0.003."
        ),
    ] = None
    cold_threshold: ColdThreshold = None
