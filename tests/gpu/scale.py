"""With GPU_TESTS=toy, the tests of this folder run on the CPU, with smaller models."""

import os

TOY = os.environ.get("GPU_TESTS") == "toy"
DEVICE = "cpu" if TOY else "auto"
