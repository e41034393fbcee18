"""The trainer's tests that run on whatever device there is: CUDA under `make test-gpu`.

They need no Spark and no network, since their dataset and backbone are stored. The losses that
they expect were computed on a CPU, in fp32, by a trainer without flat buffers or padded shapes.
"""

import pytest

from support import stored_training


@pytest.fixture(autouse=True)
def in_a_copy_of_the_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_training(tmp_path))
