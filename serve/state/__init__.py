"""What a service was told, kept across restarts and changes of model.

Every write goes to a log first, in SQLite or Redis. Each worker follows that log and holds the
counts and articles in memory, so answers never wait for the store. `serve --log` is another log:
the Parquet files that `log_writer.py` writes for the night.
"""
