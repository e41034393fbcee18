"""A log of several files."""

import pytest

from bigfair.core.errors import InputError
from bigfair.etl.events.logs import source_of
from bigfair.inputs.roles import Roles
from bigfair.store.location import Location


def test_a_json_file_with_no_article_at_all_is_part_of_its_log(tmp_path):
    (tmp_path / "1").write_text('{"user_id": 1}')
    roles = Roles(["user_id", "news_id"])
    with pytest.raises(InputError, match="no column news_id"):
        _ = source_of(tmp_path, "events", roles, Location.of("out")).head
    (tmp_path / "2").write_text('{"user_id": 1, "news_id": 5}')
    source = source_of(tmp_path, "events", roles, Location.of("out"))
    assert [rows["news_id"].to_pylist() for rows in (*source.batches(), source.head)] == [
        [None],
        ["5"],
        ["5"],
    ]
