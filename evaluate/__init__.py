"""Scores to metrics, and metrics to a verdict."""
