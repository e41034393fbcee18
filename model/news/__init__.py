"""News encoders, one in each file. Each goes with any user encoder."""
