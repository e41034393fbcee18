import pytest

from bigfair.serve import routes
from live_service import Valkey


@pytest.fixture
def without_background_tasks(monkeypatch):
    """For a `LocalService`, which would wait in vain for its lists to take in a late event."""
    monkeypatch.setattr(routes, "_SECONDS_FOR_LATE_EVENTS", 0)


@pytest.fixture
def valkey(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))  # for its list of erasures
    if not Valkey.PROGRAM:
        pytest.skip("neither valkey-server nor redis-server is installed")
    with Valkey(tmp_path / "valkey") as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    is_file = request.param == "sqlite"
    return str(tmp_path / "state.db") if is_file else request.getfixturevalue("valkey").url
