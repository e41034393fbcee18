"""That the benchmarks run, and count what they say. Their times are not tested."""

import re
import sys

import pytest

from support import ROOT, finish, start

# All that bigfair needs and that torch, transformers and pyarrow do not bring along.
ABSENT = ["deepspeed", "pandas", "petastorm", "pydantic", "pyspark", "psutil", "sklearn"]
BARE = f"""
import runpy, sys
from importlib.machinery import PathFinder

class Without(PathFinder):
    @classmethod
    def find_spec(cls, name, *more):
        return None if name in {ABSENT} else super().find_spec(name, *more)

sys.meta_path[sys.meta_path.index(PathFinder)] = Without
sys.path.insert(0, {str(ROOT / "benchmarks")!r})
runpy.run_path(sys.path[0] + "/train_step.py", run_name="__main__")
"""


@pytest.mark.parametrize("flags", [[], ["--trainable-layers", 1, "--fp16"]])
def test_the_step_benchmark_needs_only_torch_transformers_and_pyarrow(logs, backbone, flags):
    sizes = ["--batch-size", 4, "--window", 32, "--rounds", 1]
    command = [sys.executable, "-c", BARE, logs / "train", "--backbone", backbone, *sizes, *flags]
    printed = finish(start(*command)).out
    found = re.findall(r"^ ?(Padded|Speedy\S+|Ours, \w+) +\S+ +([\d,]+) ", printed, re.M)
    padded, distinct, exact, fast = (int(tokens.replace(",", "")) for _, tokens in found)
    assert 55 * 30 == padded > distinct > exact > fast
