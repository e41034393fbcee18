"""Each kind of log, turned into impressions."""
