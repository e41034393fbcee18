"""Cases for `parametrize`, of which `make test` runs a few and `make test-slow` the others."""

import itertools

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def grid(*axes, quick):
    """Every combination of the axes' values. All but those in `quick` are slow."""
    cases = list(itertools.product(*axes))
    assert all(case in cases for case in quick), "a quick case is not in the grid"
    return [case if case in quick else slow(*case) for case in cases]
