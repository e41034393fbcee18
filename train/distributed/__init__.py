"""Ranks, their devices, and the DeepSpeed engine that updates the weights."""
