"""What one step, or one window of steps, computes."""
