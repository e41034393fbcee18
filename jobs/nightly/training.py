"""How a night trains: from the run in production, or else from scratch as suits the machine."""

from dataclasses import dataclass
from pathlib import Path

import torch

from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.core.keywords import paths
from bigfair.inputs.text import read_toml
from bigfair.jobs.nightly.settings import NightSettings, StepTable
from bigfair.jobs.nightly.step_options import TRAIN
from bigfair.jobs.nightly.store import Store
from bigfair.model.registry import find_model, load_plugins
from bigfair.store.dataset import Dataset
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.production import Production
from bigfair.store.run import Run
from bigfair.store.signed_uris import with_secret
from bigfair.train.presets import resolve_settings
from bigfair.train.settings import ARCHITECTURAL, TrainSettings
from bigfair.train.state.runs import edited_parts, refuse_other_settings, settings_of

_USUAL = {"ranker": True, "last_days": 28}


@dataclass(frozen=True)
class Training:
    flags: list[str]
    settings: TrainSettings

    @classmethod
    def of(cls, night: NightSettings, source: Location | None, *more: str) -> "Training":
        load_plugins(paths(night.plugins))
        in_config = read_toml(Path(night.train["config"])) if "config" in night.train else {}

        def with_defaults(usual: StepTable, *start: str) -> "Training":
            table = {name: usual[name] for name in usual if name not in in_config} | night.train
            flags = [*TRAIN.flags(table, "[train]"), *start, *more]
            asked = TRAIN.parsed(flags, "[train]")
            return cls(flags, resolve_settings(asked.preset, asked.config, asked.chosen_settings()))

        if source:
            warm = with_defaults(_USUAL, f"--init-from={with_secret(source.uri)}")
            ours, theirs = vars(warm.settings), vars(settings_of(Run.open(source)))
            if not (changed := [name for name in ARCHITECTURAL if ours[name] != theirs[name]]):
                return warm
            note(f"{source} has another {changed[0]}, so this night trains from scratch.")
        has_gpu = night.launchers.gpus or torch.cuda.is_available()
        preset = {"preset": "fast" if has_gpu else "laptop"}
        return with_defaults(preset | _USUAL | _backbone_of_starter(night))

    @property
    def new_backbone(self) -> str | None:
        is_fresh, reads = not self.settings.init_from, find_model(self.settings.model).reads
        return self.settings.backbone if is_fresh and reads == "backbone" else None

    def continues(self, run: Run, dataset: Location) -> bool:
        """Whether the run began with these settings and plugins, and on the samples of today."""
        try:
            refuse_other_settings(run, self.settings)
            has_samples = run.dataset().sample_files() == Dataset.open(dataset).sample_files()
            return has_samples and not edited_parts(run.record, self.settings)
        except InputError:
            return False


def _backbone_of_starter(night: NightSettings) -> StepTable:
    """It was chosen for the site's language, which a preset's may not know."""
    model = Production.read(Store(Location.of(night.store)).production).model
    record = ModelFolder.open(model).record if model else None
    return {"backbone": record.settings["backbone"]} if record and record.is_starter else {}
