"""What requests and answers hold, and the limits on it. Class names are OpenAPI's schema names."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    StrictBool,
    StrictFloat,
    StrictInt,
    StringConstraints,
    ValidationError,
    WithJsonSchema,
    create_model,
)
from starlette.convertors import PathConvertor, register_url_convertor

from bigfair.core.errors import InputError
from bigfair.events.articles import data_text, plain_tags, plain_text
from bigfair.events.ids import LONGEST_ID, id_of
from bigfair.events.times import time_at, time_of
from bigfair.recommend.request import DECLARED, IdList, NameList, OneId
from bigfair.signals.totals import MOST_SEGMENTS
from bigfair.store.documents import IfAny

MOST_BODY_BYTES = 4 * 2**20
MOST_IDS = 10_000  # in a history, among candidates, or to exclude
MOST_EVENTS = 10_000
MOST_NEWS = 1_000
MOST_TAGS = 100

_MOST_FAULTS_NAMED = 100
_EARLIEST, _LATEST = time_of("1900-01-01"), time_of("2201-01-01")
_TIME_SCHEMA = WithJsonSchema(
    {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "number"}]}
)

Value = TypeVar("Value")


def _validator(read: Callable[[Any], object]) -> Callable[[Any], object]:
    """pydantic names the field of a ValueError."""

    def validate(value: object) -> object:
        try:
            return read(value)
        except InputError as error:
            raise ValueError(str(error)) from None

    return validate


def _any_time(value: object) -> int:
    """A number that is no time is an unset clock's, and its event counts as too old."""
    if type(value) in (int, float):
        with suppress(InputError):
            return time_of(value)
        return 0
    return time_of(value)


def _moment(value: object) -> datetime:
    if not _EARLIEST <= (microseconds := time_of(value)) < _LATEST:
        raise InputError("the year must lie between 1900 and 2200.")
    return time_at(microseconds)


def _as_written(value: object) -> str:
    """An article's id, which a later step can read. The catalogue knows its other spellings."""
    plain = id_of(value)
    return plain if plain and not isinstance(value, str) else str(value)


Name = Annotated[str, StringConstraints(max_length=256)]
Id = Annotated[str, StringConstraints(max_length=LONGEST_ID)] | StrictInt | StrictFloat
Ids = Annotated[list[Id], Field(max_length=MOST_IDS, fail_fast=True)]
Names = Annotated[list[Name], Field(max_length=MOST_IDS, fail_fast=True)]
NewsId = Annotated[str, BeforeValidator(_validator(_as_written), Id)]
OptionalId = Annotated[str | None, BeforeValidator(_validator(id_of), Id | None)]
Time = Annotated[datetime, BeforeValidator(_validator(_moment)), _TIME_SCHEMA]
AnyTime = Annotated[int, BeforeValidator(_validator(_any_time)), _TIME_SCHEMA]
Title = Annotated[str, StringConstraints(max_length=1_000), AfterValidator(plain_text)]
Abstract = Annotated[str, StringConstraints(max_length=10_000), AfterValidator(plain_text)]
Tags = Annotated[
    list[Name], Field(max_length=MOST_TAGS), AfterValidator(lambda tags: plain_tags(tags) or [])
]
Data = Annotated[str | None, BeforeValidator(_validator(data_text), dict[str, Any] | None)]
Faults = Annotated[IfAny[list[str]], Field(description="Of the first rows that were malformed.")]
Context = Annotated[
    dict[Name, Name | StrictBool | StrictInt | StrictFloat | None],
    Field(max_length=MOST_SEGMENTS, description="Segments' values, as in the log."),
]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def _question() -> type[BaseModel]:
    """A request's options, with JSON's types and our limits. Null stands for the default."""
    by_kind = {IdList: Ids, NameList: Names, OneId: Id}
    top = Annotated[StrictInt, Field(le=MOST_IDS)]
    by_name = {"top": top, "time": Time, "context": Context}
    fields: dict[str, Any] = {"user_id": (OptionalId, None)}
    for name, (kind, option) in DECLARED.items():
        in_json = by_name.get(name) or by_kind.get(type(option), kind)
        bounded = Annotated[in_json, Field(ge=option.ge, le=option.le)]  # type: ignore[valid-type]
        fields[name] = bounded | None, Field(None, description=option.help)
    return create_model("Question", __base__=_Body, **fields)


if TYPE_CHECKING:
    Question = BaseModel
else:
    Question = _question()


class Explained(BaseModel):
    groups: dict[str, float] = Field(description="What each group of signals adds to the score.")
    closest_click: str | None


class Recommended(BaseModel):
    news_id: str
    score: float
    title: str | None
    data: dict[str, Any] | None = None
    explanation: Explained | None = None


class Answer(BaseModel):
    recommendations: list[Recommended]
    unknown: list[str]
    unknown_filters: dict[str, list[str]] = Field(description="Names that no article has.")
    counts_as_of: datetime | None = Field(description="Null unless the counts are old.")
    request_id: str = Field(description="Send it as the impression_id of this list's events.")
    model: str
    arm: str | None = Field(description="control or candidate, for a user_id in an experiment.")


class View(_Body):
    news_id: NewsId
    time: AnyTime
    clicked: bool
    user_id: OptionalId = None
    impression_id: OptionalId = None
    position: int | None = Field(None, ge=1, le=MOST_IDS, strict=True, description="1 is first.")
    page: OptionalId = None
    context: Context | None = None


class Views(_Body):
    events: list[SkipValidation[View]] = Field(max_length=MOST_EVENTS)  # `sound_rows` checks each.


class Counted(BaseModel):
    taken: int
    left_out: int
    reasons: dict[str, int]
    faults: Faults = []


class Story(_Body):
    news_id: NewsId
    title: Title
    abstract: Abstract | None = None
    category: Name | None = None
    tags: Tags | None = None
    data: Data = Field(None, description="Such as a link. It comes back with each recommendation.")
    published: Time | None = None


class Stories(_Body):
    news: list[SkipValidation[Story]] = Field(max_length=MOST_NEWS)


class Patch(_Body):
    """Only the fields that are given change. Null clears one."""

    title: Title = ""
    abstract: Abstract | None = None
    category: Name | None = None
    tags: Tags | None = None
    data: Data = None
    published: Time | None = None
    blocked: StrictBool | None = False
    pin: int | None = Field(None, ge=1, le=MOST_IDS, strict=True, description="A place, from 1.")
    pin_until: Time | None = Field(None, description="By default until `pin` is cleared.")


class Article(BaseModel):
    news_id: str
    title: str
    abstract: str | None
    category: str | None
    tags: list[str]
    data: dict[str, Any] | None
    published: datetime | None
    blocked: bool = False
    pin: int | None = None
    pin_until: datetime | None = None


class Added(BaseModel):
    added: int
    faults: Faults = []


class Removed(BaseModel):
    removed: int


class Remembered(_Body):
    history: Ids = Field(description="Oldest first. The latest 50 are kept.")


class Merge(_Body):
    visitor: OptionalId = Field(alias="from", description="The id that they had until now.")


class Experiment(BaseModel):
    id: str
    candidate: str = Field(description="Its model's identity.")
    share: float = Field(description="Of readers, who get the candidate.")


class Health(BaseModel):
    status: Literal["ok", "degraded"]
    model: str = Field(description="The identity of the model that answers, or the control.")
    experiment: Experiment | None = Field(description="Null until both arms are loaded.")
    problems: list[Literal["state_away", "promoted_model_failed", "log_behind", "counts_old"]]


class Refusal(BaseModel):
    message: str


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # for an id in a path. Starlette's own stops at a line break.


register_url_convertor("any_text", _AnyText())


def sound_rows(
    rows: Sequence[object], field: str, read: Callable[[object], Value]
) -> tuple[list[Value], list[str]]:
    """Those that can be read, and the first faults of the rest. With no sound row, it refuses."""
    sound, faults = [], []
    for number, row in enumerate(rows):
        try:
            sound.append(read(row))
        except ValidationError as error:
            problem = error.errors()[0]
            faults.append(fault_of([field, number, *problem["loc"]], problem["msg"]))
        except InputError as error:
            faults.append(fault_of([field, number], str(error)))
    if faults and not sound:
        raise InputError(f"{faults[0]} /openapi.json has the schema.")
    return sound, faults[:_MOST_FAULTS_NAMED]


def fault_of(place: Iterable[object], rule: str) -> str:
    # pydantic ends the place with the name of the type that it tried, which is no field's.
    steps = ".".join(str(step) for step in place if step != "constrained-str")
    fault = f"{steps or 'the body':.300}: {rule.removeprefix('Value error, ').rstrip('.')}."
    return fault.encode(errors="replace").decode()  # It may quote half of a surrogate pair.
