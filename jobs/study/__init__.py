"""A study: a grid of runs with several seeds, and the paper's tables and figures from them."""
