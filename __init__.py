"""Measure and mend the unfairness of big news recommenders to cold users."""

from typing import TYPE_CHECKING

from bigfair.core import __version__

if TYPE_CHECKING:
    from bigfair.recommend.recommender import Recommender

__all__ = ["Recommender", "__version__"]


def __getattr__(name: str) -> object:
    # On demand, because it loads torch, which `--help` and the Spark side must do without.
    if name == "Recommender":
        from bigfair.recommend.recommender import Recommender

        return Recommender
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
