"""What the server that forks the tests' ranks has imported."""

import atexit
import gc
import os
from importlib import import_module

gc.disable()
for name in (
    "fsdp_trainer.api",
    "fsdp_trainer.backends.ddp.backend",
    "fsdp_trainer.backends.fsdp2.backend",
    "fsdp_trainer.cli.main",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
    "peft",
    "pytest",
):
    import_module(name)
# DeepSpeed settles on a device as it is imported, and a GPU's driver does not survive a fork.
if not import_module("torch").cuda.device_count():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import_module("deepspeed")
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)
