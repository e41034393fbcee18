import shutil

import pytest

from support import ROOT


@pytest.fixture
def stored(request, tmp_path):
    version = getattr(request, "param", 3)
    return shutil.copytree(ROOT / f"tests/stored/{version}", tmp_path / "stored")
