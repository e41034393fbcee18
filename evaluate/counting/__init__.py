"""One pass over scored impressions, on Spark or in this process, that leaves small sums."""
