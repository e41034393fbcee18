"""Scores to metrics, with Spark."""
