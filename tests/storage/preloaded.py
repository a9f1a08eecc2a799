"""What the fork server imports, once."""

import os
from importlib import import_module

os.environ["DS_ACCELERATOR"] = "cpu"
for name in (
    "fsdp_trainer.api",
    "fsdp_trainer.backends.ddp.backend",
    "fsdp_trainer.backends.fsdp2.backend",
    "fsdp_trainer.backends.zero.backend",
    "fsdp_trainer.models.gpt.model",
    "fsdp_trainer.reporting.wandb_sink",
    "torch._dynamo",
    "deepspeed",
    "boto3",
    "tests.storage.launches",
):
    import_module(name)
