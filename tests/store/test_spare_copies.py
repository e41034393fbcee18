"""A file that is replaced under its own name lasts through an upload that is killed."""

import pyarrow as pa
import pytest

from bigfair.store import location
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location
from bigfair.train.states import MetricsLogger


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(location, "_MOUNTED_STORES", (f"{tmp_path.resolve()}/",))
    return Location.of(tmp_path)


def overwrite_until_killed(file, content, at_upload, monkeypatch):
    """As on Azure, the upload that is killed leaves its file empty."""
    write, uploads = Location.write, []

    def upload(target, data):
        uploads.append(target)
        write(target, b"" if len(uploads) == at_upload else data)
        if len(uploads) == at_upload:
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(Location, "write", upload)
        with pytest.raises(SystemExit):
            file.overwrite(content)


@pytest.mark.parametrize(("second_kill", "left"), [(1, b"second"), (2, b"second"), (3, b"third")])
def test_two_kills_in_a_row_leave_a_whole_content(store, monkeypatch, second_kill, left):
    (file := store / "model.json").overwrite(b"first")
    overwrite_until_killed(file, b"second", 2, monkeypatch)
    assert file.read() == b""
    overwrite_until_killed(file, b"third", second_kill, monkeypatch)
    file.restore()
    assert (file.read(), store.names()) == (left, ["model.json"])


def test_the_spares_that_release_0_3_left_still_count(store):
    Forgotten().adding(["U1"]).write(store)
    (store / "forgotten.spare.json").write((store / "forgotten.json").read())
    (store / "versions/metrics.jsonl").write(line := b'{"step": 1, "loss": 0.5}\n')
    for name in ("forgotten.json", "metrics.jsonl"):
        (store / name).write(b"")
    assert Forgotten.read(store).among(pa.array(["U1", "U2"])).tolist() == [True, False]
    MetricsLogger(store, len(line)).close()
    assert (store / "metrics.jsonl").read() == line
