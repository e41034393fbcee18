"""A log that is taken for clicks only, though a column tells them from views."""

import numpy as np
import pandas as pd
import pytest

from bigfair.core.errors import InputError
from bigfair.etl.events.clicks_only import LabelWatch
from bigfair.inputs.reader import read_table_rows
from bigfair.inputs.roles import Roles


def log_with(tmp_path, name, cells, shown=1):
    rows = {
        "user_id": np.arange(60) // shown,
        "time": 1,
        name: np.resize(np.array(cells, object), 60),
    }
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv")
    return next(read_table_rows(tmp_path / "log.csv", Roles(["user_id", "time"], also_reads=bool)))


@pytest.mark.parametrize(
    ("name", "cells", "shown", "advice"),
    [
        ("hasClicked", [True, False], 1, "clicked=hasClicked"),
        ("target", [1, -1], 1, "clicked=target"),
        ("click_count", [0, 1, 2, 5], 1, "clicked=click_count"),
        ("clicked_at", ["2024-03-01", None], 1, "clicked=clicked_at"),
        ("f7", [1, 0, 0], 3, "clicked=f7"),
        ("action", ["a", "b"], 1, "event=action"),
        ("EventTypeId", [1, 2, 3], 1, "event=EventTypeId"),
        ("what", ["teaser_view", "teaser_click"], 1, "event=what"),
        ("what", ["impression"], 1, "event=what"),
        ("is_mobile", [1, 0, 0], 1, None),
        ("rating", [1, 2, 3, 4, 5], 3, None),
        ("click_position", [0, 1, 2], 1, None),
        ("click_timestamp", range(60), 1, None),
        ("event_name", ["page_view"], 1, None),
        ("event_id", range(30), 1, None),
        ("section", ["reviews", "sport", "reading", "local", "world"], 1, None),
    ],
)
def test_a_column_that_tells_clicks_from_views_is_noticed(tmp_path, name, cells, shown, advice):
    rows = log_with(tmp_path, name, list(cells), shown)
    if advice:
        with pytest.raises(InputError, match=f"--column {advice}"):
            LabelWatch(rows)
    else:
        LabelWatch(rows).check(rows)


def test_so_is_one_whose_other_values_are_in_a_later_file(tmp_path):
    watch = LabelWatch(log_with(tmp_path, "kind", ["click"]))
    with pytest.raises(InputError, match="click, view"):
        watch.check(log_with(tmp_path, "kind", ["view"]))
    with pytest.raises(InputError, match="clicked=label"):
        watch.check(log_with(tmp_path, "label", [0, 1]))
