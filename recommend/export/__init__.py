"""A run, or a table of articles alone, to a model folder."""
