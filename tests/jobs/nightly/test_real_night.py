"""One night with its real steps."""

import json
import signal
from unittest import mock

from bigfair import Recommender, api
from bigfair.store import Dataset
from bigfair.store.run import Run
from bigfair.train.loop import Trainer


def validate_and_get_a_signal(trainer, validate=Trainer._validate):
    validate(trainer)
    signal.raise_signal(signal.SIGTERM)


def test_a_held_night_is_repeated_with_a_mended_file_and_ships(nights, backbone, tiny, tmp_path):
    logs = api.simulate(tmp_path / "logs", users=600, articles=500, format="events", days=3)

    def night(steps, gate, status):
        options = f"""
            [etl]
            since = 2019-11-09
            [train]
            config = "{tiny[1]}"
            backbone = "{backbone}"
            ranker = false
            popularity = true
            max_steps = {steps}
            [evaluate]
            min_cold_auc = {gate}
            max_unfairness = false
            cold_threshold = 20 # A gate needs 30 cold readers.
        """
        return nights.really(logs, options, "--day=2019-11-12", status)

    assert "--min-cold-auc 0.99 failed" in night(1, 0.99, status=3)
    assert "has ended already" in night(1, 0.98, status=3)
    with mock.patch.object(Trainer, "_validate", validate_and_get_a_signal):
        assert "stopped by a signal" in night(2, 0.3, status=1)
    assert "is in production" in night(2, 0.3, status=0)

    assert Run.open(nights.store / "runs/2019-11-12").steps() == [2]
    report = json.loads((nights.store / "reports/2019-11-12/metrics.json").read_text())
    assert [gate["passed"] for gate in report["gates"]] == [True]
    recommender = Recommender.load(nights.store / "production")
    assert str(recommender.record.popularity_day) == "2019-11-12"
    assert recommender.count_news() == Dataset.open(nights.store / "dataset").news().count_rows()
    assert len(recommender.recommend()) == 10
