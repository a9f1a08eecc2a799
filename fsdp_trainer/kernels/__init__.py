"""Fused kernels, each beside its plain PyTorch form."""
