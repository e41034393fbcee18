"""Seeded news logs with the shape of MIND, for demos, tests and benchmarks."""
