"""Logs to datasets, with Spark."""
