"""Datasets to checkpoints and scores, with Petastorm and DeepSpeed."""
