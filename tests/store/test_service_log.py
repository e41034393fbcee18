"""A service's log is read while other workers write it."""

import pyarrow as pa

from bigfair.store.location import Location
from bigfair.store.service import EDITED, NEWS, ServiceLog


def test_an_upload_of_news_that_has_only_begun_is_read_once_it_is_whole(tmp_path):
    log = ServiceLog(Location.of(tmp_path))
    log.add_news(pa.Table.from_pylist([{"news_id": "N1", EDITED: 7}], NEWS))
    [file] = (tmp_path / "news").iterdir()
    whole = file.read_bytes()
    file.write_bytes(b"")  # as on Azure
    assert (log.edit_times(), len(log.edits_after(0))) == ({}, 0)
    file.write_bytes(whole)
    assert (log.edit_times(), len(log.edits_after(0))) == ({"N1": 7}, 1)
