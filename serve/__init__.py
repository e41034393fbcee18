"""The HTTP service and its state. Events come in at `http/reader_routes.py`."""
