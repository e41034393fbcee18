"""Scoring a split with a run's checkpoints."""
