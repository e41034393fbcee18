"""Judging an A/B test from its event log: events, tally, statistics, decision, report."""
