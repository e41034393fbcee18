"""Kernels and threads that make torch faster on a CPU. The models themselves know nothing of them."""
