"""One night's work, from events to production."""
