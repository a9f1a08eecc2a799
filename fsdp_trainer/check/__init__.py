"""`check`: every backend beside a plain PyTorch loop, on the devices at hand."""
