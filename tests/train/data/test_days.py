"""--last-days and --refit."""

import re
import shutil

from bigfair.store import Dataset
from bigfair.store.run import Run
from support import ROOT, bigfair, refused


def steps_of_an_epoch(dataset, out, *flags):
    told = bigfair("train", dataset, "--out", out, "--epochs", 1, *flags).err
    return int(re.search(r"for (\d+) steps", told)[1])


def samples_by_day(dataset, splits):
    days = {}
    for part in Dataset.open(dataset).manifest.parts:
        if part.split in splits and part.samples:
            days[part.day] = days.get(part.day, 0) + part.samples.rows
    return [rows for _, rows in sorted(days.items())]


def test_last_days_trains_on_those_alone(dataset, tiny, tmp_path):
    samples = samples_by_day(dataset, ["train"])
    steps = steps_of_an_epoch(dataset, tmp_path / "run", *tiny, "--last-days", 2)
    assert len(samples) > 2 and steps == -(-sum(samples[-2:]) // 8)
    assert Run.open(tmp_path / "run").record.checkpoints[-1].overall is not None
    assert "`etl events`" in refused("train", dataset, "--out", tmp_path / "no", *tiny, "--refit")


def test_a_refit_takes_the_newest_days_and_says_so_and_is_not_inherited(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/2", tmp_path / "stored")
    dataset, one_by_one = stored / "dataset", ["--batch-size", 1, "--last-days", 2]
    source = ["--init-from", stored / "runs/plm-nr"]
    steps = steps_of_an_epoch(dataset, tmp_path / "refit", *source, *one_by_one, "--refit")
    assert steps == sum(samples_by_day(dataset, ["train", "valid", "test"])[-2:])
    refit = Run.open(tmp_path / "refit").record
    assert refit.checkpoints[-1].overall is None and "is a refit" in refit.notes[-1]
    bigfair("train", dataset, "--out", tmp_path / "next", "--init-from", tmp_path / "refit")
    following = Run.open(tmp_path / "next").record
    assert following.checkpoints[-1].overall is not None and "refit" not in str(following.notes)
