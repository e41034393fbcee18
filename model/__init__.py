"""Encoders and losses, in plain torch."""
