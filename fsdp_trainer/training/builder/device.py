"""Settings of the whole process that suit the device, held only while a model is at work."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels.cpu.products import fp32_products
from fsdp_trainer.kernels.embedding import fp32_embedding_sums
from fsdp_trainer.runtime import device_spec, hardware, host_memory

logger = logging.getLogger(__name__)


@contextmanager
def device_settings(config: Config, device: torch.device) -> Iterator[None]:
    card = hardware.gpu(device)
    if config.kernels == "fused" and not hardware.can_compile(device):
        raise UserError(
            "kernels=fused needs a C++ compiler and Python's headers, and on a GPU Triton. "
            "Install them, or set kernels=auto."
        )
    if config.kernels == "auto" and card and not hardware.can_compile(device):
        logger.warning(
            "The fused kernels need a C++ compiler, Python's headers and Triton. Using the plain "
            "ones, which are slower."
        )
    if config.precision == "fp32" and card and card.has_bf16:
        logger.info(
            "precision=fp32 is exact, with no TF32, so it leaves the tensor cores idle. "
            "precision=bf16 keeps fp32 weights and is several times as fast."
        )
    with ExitStack() as stack:
        stack.enter_context(device_spec.choose(config.kernels, device))
        stack.enter_context(host_memory.cache(config.memory.host_cache_mib, card is not None))
        if config.precision != "fp32":
            stack.enter_context(fp32_products(device))
            stack.enter_context(fp32_embedding_sums(device))
        yield
