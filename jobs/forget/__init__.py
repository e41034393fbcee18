"""`forget`: removing readers from all that is stored. It is the one exception to immutable files."""
