"""Faster forms of torch's modules for a CPU. The models themselves know nothing of them."""
