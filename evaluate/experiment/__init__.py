"""Judging an A/B test from its event log: events, then counting, statistics, decision and report."""
