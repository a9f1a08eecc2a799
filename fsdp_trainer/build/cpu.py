"""Settings of the whole process that make a CPU faster, held only while a model is at work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from fsdp_trainer import hardware, host_memory
from fsdp_trainer.config.schema import Config
from fsdp_trainer.kernels.cpu_products import fp32_products


@contextmanager
def tuned_cpu(config: Config, device: torch.device) -> Iterator[None]:
    on_gpu = hardware.gpu(device) is not None
    products = nullcontext() if config.precision == "fp32" else fp32_products(device)
    with products, host_memory.cache(config.memory.host_cache_mib, on_gpu):
        yield
