"""The HTTP service and its state. Events come in at `routes.py`, and `events.py` reads them."""
