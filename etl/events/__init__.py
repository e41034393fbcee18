"""A publisher's raw events to a dataset, a day at a time. `job.py` tells the steps in order."""
