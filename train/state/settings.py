"""The model that a new run starts with."""

from pydantic import Field

from bigfair.model.backbones.settings import BackboneSettings
from bigfair.model.news.settings import NewsSettings
from bigfair.model.popularity import MixName
from bigfair.model.users.settings import UserSettings


class ModelSettings(UserSettings, NewsSettings, BackboneSettings, frozen=True):
    model: str = "plm-nr"
    popularity: bool = False
    popularity_mix: MixName | None = None  # by default a stored run's own, and else adaptive
    dropout: float = Field(default=0.2, ge=0, lt=1)
    init_from: str | None = None
