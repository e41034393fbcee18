"""From figures to what they mean, and to ship or hold."""
