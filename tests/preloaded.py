"""What the server that forks the tests' ranks has imported."""

import atexit
import gc
from importlib import import_module

gc.disable()
for name in (
    "fsdp_trainer.api",
    "fsdp_trainer.backends.ddp.backend",
    "fsdp_trainer.backends.fsdp2.backend",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
    "peft",
    "pytest",
):
    import_module(name)
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)
