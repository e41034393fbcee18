"""The model that a new run starts with."""

from pydantic import Field, field_validator

from bigfair.core.keywords import listed
from bigfair.core.uris import split_secret
from bigfair.model.backbones.settings import BackboneSettings
from bigfair.model.news.settings import NewsSettings
from bigfair.model.popularity import MixName
from bigfair.model.users.settings import UserSettings
from bigfair.store.location import Location


class ModelSettings(UserSettings, NewsSettings, BackboneSettings, frozen=True):
    model: str = "plm-nr"
    popularity: bool = False
    popularity_mix: MixName | None = None  # by default a stored run's own, and else adaptive
    ranker: bool = False
    context: list[str] = []  # the segments that the ranker reads
    dropout: float = Field(default=0.2, ge=0, lt=1)
    init_from: str | None = None

    @field_validator("init_from")
    @classmethod
    def _without_secret(cls, given: str | None) -> str | None:
        """Settings are stored and compared. `Location.of` keeps the secret for this process."""
        return Location.of(given).uri if given and split_secret(given)[1] else given

    @field_validator("context", mode="before")
    @classmethod
    def _one_or_many(cls, given: object) -> object:
        return listed(given) if isinstance(given, str | tuple) else given
