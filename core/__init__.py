"""What all stages share: errors, options, the console, processes, Spark and the metric kernel."""

__version__ = "0.4.0"
