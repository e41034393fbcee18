"""The HTTP service and its state. Events come in at `reader_routes.py`."""
