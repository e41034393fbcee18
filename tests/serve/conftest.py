import shutil

import pytest

from support import bigfair


@pytest.fixture(scope="package")
def model(tmp_path_factory, dataset, tiny):
    """A model with frozen layers and popularity. Its run lies beside it, with test scores."""
    folder = tmp_path_factory.mktemp("served")
    flags = ["--trainable-layers", 1, "--popularity", "--max-steps", 30, "--eval-every", 15]
    bigfair("train", dataset, "--out", folder / "run", *tiny, *flags)
    bigfair("score", folder / "run")
    bigfair("export", folder / "run", "--out", folder / "exported")
    return shutil.move(folder / "exported", folder / "moved")
