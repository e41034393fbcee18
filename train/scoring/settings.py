"""How `score` and `predict` use the machine: flags over a config file over the run's own."""

from pathlib import Path

from bigfair.store.run import Run
from bigfair.train.distributed.settings import DeviceSettings
from bigfair.train.settings import checked_settings, read_config
from bigfair.train.step.settings import MemorySettings


class ScoreSettings(DeviceSettings, MemorySettings, frozen=True):
    """Here the precision `auto` means the run's."""


def resolve_score_settings(run: Run, config: Path | None, precision: str | None) -> ScoreSettings:
    """The file may be the one that the run was trained with. Its other settings have no effect."""
    stored = checked_settings(run.record.settings)
    inherited = stored.model_dump(exclude={"precision"})
    if stored.cache_folder and not Path(stored.cache_folder).is_dir():
        del inherited["cache_folder"]  # The run was trained on another machine.
    _, from_file = read_config(config)
    flags = {"precision": precision} if precision else {}
    chosen = checked_settings(inherited | from_file | flags)
    return ScoreSettings(**chosen.model_dump(include=set(ScoreSettings.model_fields)))
