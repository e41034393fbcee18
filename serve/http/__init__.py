"""`bigfair serve`: a recommender behind HTTP."""
