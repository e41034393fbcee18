"""pytest's workers each collect the tests, and refuse to run unless they find the same ones."""

import sys

import pytest

from support import ROOT, finish, start


@pytest.mark.slow
def test_the_tests_ids_depend_on_neither_the_clock_nor_the_hash_seed():
    def ids(hash_seed):
        collect = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "", ROOT / "tests"]
        printed = finish(start(*collect, PYTHONHASHSEED=hash_seed)).out
        return [line for line in printed.splitlines() if "::" in line]

    first = ids("1")
    assert len(first) > 100
    assert ids("2") == first
