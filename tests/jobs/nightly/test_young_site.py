"""From a starter model and a log of a few days to trained models, with real steps."""

from pathlib import Path

import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from bigfair import Recommender, api
from bigfair.store.run import Run
from support import BIN, bigfair, files_below, free_port, refused

pytestmark = pytest.mark.slow


def test_a_starter_is_replaced_as_soon_as_the_log_has_enough_days(backbone, tiny, tmp_path):
    logs = api.simulate(tmp_path / "simulated", users=1500, format="events", days=5)
    events = ds.dataset(logs / "events", partitioning="hive").to_table()
    days = events["time"].cast("date32").cast("string")
    log, store = tmp_path / "log", tmp_path / "store"

    def log_until(night):
        for day in (f"2019-11-{number:02}" for number in range(9, night)):
            file = log / "events" / f"day={day}" / "part.parquet"
            if not file.exists():
                file.parent.mkdir(parents=True)
                rows = events.filter(pc.equal(days, day))
                pq.write_table(rows.select([n for n in rows.column_names if n != "day"]), file)
        return f"2019-11-{night:02}"

    (log / "news").mkdir(parents=True)
    (log / "news/part.parquet").write_bytes((logs / "news.parquet").read_bytes())
    starter = api.export(news=log / "news", backbone=backbone, out=store / "starter")
    api.promote(starter, to=store / "production")
    (hostfile := tmp_path / "hostfile").write_text("127.0.0.1 slots=1\n")
    deepspeed = f"--hostfile {hostfile} --no_ssh --node_rank 0 --master_addr 127.0.0.1"
    (file := tmp_path / "night.toml").write_text(f"""
        events = "{log}/events"
        news = "{log}/news"
        store = "{store}"
        keep_nights = 1
        launchers.gpus = "{BIN}/deepspeed {deepspeed} --master_port {free_port()} --module bigfair.cli"
        [train]
        config = "{tiny[1]}"
        backbone = "{backbone}"
        max_steps = 10
        eval_every = 5
        [evaluate]
        min_cold_auc = 0.4
        max_auc_drop = 0.2
        max_unfairness = 0.2
        min_front_page_gain = -0.5
    """)

    before = files_below(store / "production")
    assert "no day to train on" in refused("nightly", file, "--day", log_until(10))
    assert files_below(store / "production") == before

    first = api.nightly(file, day=log_until(11))
    assert Run.open(store / "runs/2019-11-11").record.settings["init_from"] is None
    second = api.nightly(file, day=log_until(12))
    assert Run.open(store / "runs/2019-11-12").record.settings["init_from"].endswith("11-11")
    assert Recommender.load(store / "production").record.identity == second.identity
    assert api.nightly(file, back=True) == first
    assert api.nightly(file, back=True) == starter
    for model in (first, second):
        outcome = bigfair("nightly", file, "--day", Path(model.folder).name, status=3)
        assert "was withdrawn" in outcome.err
