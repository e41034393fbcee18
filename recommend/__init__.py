"""From a model folder to lists of stories. `recommender.py` is the way in."""
