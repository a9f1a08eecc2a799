"""Compares every backend with a plain PyTorch loop, on the devices at hand."""
