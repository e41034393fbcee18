"""`bigfair serve`: a recommender behind HTTP, with state that lasts and models that change.

Every write goes to a log first, in SQLite or Redis. Each worker follows that log and holds all
state in memory, so answers never wait for the store.
"""
