import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from bigfair.store.location import Location
from bigfair.store.production import Production, changing_production
from support import ROOT, bigfair

STORED = ROOT / "tests/stored/3"


@dataclass
class Nights:
    """A store whose nights are copies of a stored run and model, for all that needs no training."""

    folder: Path

    @property
    def store(self):
        return self.folder / "store"

    def with_nights(self, *days, promoted=True):
        for day in days:
            run = shutil.copytree(STORED / "runs/plm-nr", self.store / "runs" / day)
            model = shutil.copytree(STORED / "model", self.store / "models" / day)
            for each, kind in ((run, "run"), (model, "model")):
                (each / ".bigfair.lock").write_text(f"local {kind}")
            if (
                promoted
            ):  # The command would first load the model, which takes most of a test's time.
                with changing_production(Location.of(self.store / "production")) as production:
                    production.promote(Location.of(model))

    def promote(self, model):
        bigfair("promote", model, "--to", self.store / "production")

    def production(self):
        return Production.read(Location.of(self.store / "production"))

    def launcher(self, name, script):
        """It notes each step that it is asked to start, and then runs `script`."""
        file = self.folder / name
        file.write_text(f'#!/bin/sh\nprintf "%s\\n" "$*" >>"{self.folder}/steps"\n{script}\n')
        os.chmod(file, 0o755)
        return str(file)

    def steps(self):
        """Those since the last call."""
        file = self.folder / "steps"
        steps = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        return steps

    def file(self, more="", spark="exit 0", gpus="exit 7", one_machine="exit 0"):
        """Unless told otherwise, a night passes its ETL and ends as it begins to train."""
        scripts = {"spark": spark, "gpus": gpus, "one_machine": one_machine}
        launchers = "".join(
            f"launchers.{name} = {json.dumps(self.launcher(name, script))}\n"
            for name, script in scripts.items()
        )
        file = self.folder / "night.toml"
        file.write_text(f'events = "e"\nnews = "n"\nstore = "{self.store}"\n{launchers}{more}')
        return file

    def really(self, logs, options, flag, status=0):
        """A night with no launchers, and so with its real steps. Returns all that was printed."""
        (file := self.folder / "night.toml").write_text(
            f'events = "{logs}/events"\nnews = "{logs}/news.parquet"\nstore = "{self.store}"\n{options}'
        )
        outcome = bigfair("nightly", file, flag, status=status)
        return outcome.out + outcome.err

    def source_of(self, day, more="", *flags):
        """The name of the run that a night would start from."""
        bigfair("nightly", self.file(more), "--day", day, *flags, status=1)
        source = self.steps()[-1].partition("--init-from=")[2]
        return Path(source).name or None


@pytest.fixture
def nights(tmp_path):
    return Nights(tmp_path)
