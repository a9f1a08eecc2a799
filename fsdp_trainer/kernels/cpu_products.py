from fsdp_trainer.kernels.cpu.products import WORKSPACE_BYTES as WORKSPACE_BYTES
from fsdp_trainer.kernels.cpu.products import fp32_products as fp32_products
