"""User encoders, one in each file. Each goes with any news encoder."""
