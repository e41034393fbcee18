"""Datasets, runs and scores on disk: the only way that the stages talk to each other."""

from bigfair.store.dataset import Dataset

__all__ = ["Dataset"]
