"""Measure and mend the unfairness of big news recommenders to cold users."""

__version__ = "0.1.0"
