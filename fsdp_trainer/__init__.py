"""Train language models with the same numbers on DDP, FSDP2 and DeepSpeed ZeRO.

The names in `__all__` are the public API. They load on first use, so that `--help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fsdp_trainer.errors import UserError

if TYPE_CHECKING:
    from fsdp_trainer.api import load, train
    from fsdp_trainer.config.load import load_recipe
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import LanguageModel
    from fsdp_trainer.objectives import Objective
    from fsdp_trainer.training.loop import Result

__all__ = [
    "Config",
    "LanguageModel",
    "Objective",
    "Result",
    "UserError",
    "load",
    "load_recipe",
    "train",
]

_MODULES = {
    "Config": "config.schema",
    "LanguageModel": "contracts",
    "Objective": "objectives",
    "Result": "training.loop",
    "load": "api",
    "load_recipe": "config.load",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
