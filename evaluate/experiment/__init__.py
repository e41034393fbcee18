"""Judging an A/B test from its event log: log, tally, statistics, decision, report."""
