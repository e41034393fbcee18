"""Health checks: whether each day of a dataset looks like the days before it."""
