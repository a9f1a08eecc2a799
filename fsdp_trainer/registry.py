"""The kinds of model and the backends. Each is one folder with one entry, in its `__init__.py`.

Reading a recipe reads the entries, so they import torch only inside their methods. Another
package adds an entry with `register`, from a module that it names as an entry point of the group
`fsdp_trainer` if the command line is to know it too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from fsdp_trainer.costs import Phases, Sizes, StandIn, Traffic, Usage

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.config.base import ModelSection
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Backend, Export, Json, LanguageModel, TensorSource


class Ability(Enum):
    """Each value says why a backend without the ability refuses."""

    OFFLOAD_OPTIMIZER = "it cannot offload the optimizer alone"
    OFFLOAD_ALL = "it cannot offload parameters"
    HYBRID = "it has no hybrid sharding"
    MATRICES = "its optimizer sees flat slices, not matrices"
    OWN_STEP = "DeepSpeed runs the step itself, on fp32 master weights"
    FP8 = "torchao's fp8 layers are made for torch's own engines"
    EARLY_GRADIENTS = "its gradients are not final until the backward pass ends"
    PACKED = "ZeRO, and FSDP2 before torch 2.13, shard only floating-point weights"
    SPLITS = "it gives each rank whole layers and whole rows"


OFFLOADS = {"optimizer": Ability.OFFLOAD_OPTIMIZER, "all": Ability.OFFLOAD_ALL}


class BackendKind:
    name: str
    abilities: frozenset[Ability] = frozenset()
    library: str = "torch"
    """What must be installed."""
    automatic: bool = False
    """Whether `backend.name=auto` may choose it."""
    shards_weights: bool = False
    can_stay_gathered: bool = False
    """Whether it heeds `backend.reshard`."""

    def make(self, model: LanguageModel, setup: Setup) -> Backend:
        """Give the meta model empty storage. The weights are loaded afterwards."""
        raise NotImplementedError

    def can(self, ability: Ability, world_size: int) -> bool:
        return ability in self.abilities

    def layouts(self, world_size: int) -> dict[str, Json]:
        """Its modes by label, as `backend` sections. `check` compares each with plain PyTorch."""
        offloads = [mode for mode, ability in OFFLOADS.items() if self.can(ability, world_size)]
        return {self.name: {"name": self.name}} | {
            f"{self.name}, offload {mode}": {"name": self.name, "offload": mode}
            for mode in offloads
        }

    def stand_in(self, config: Config, ranks: int) -> StandIn:
        """What `plan` runs on fake tensors. By default the backend itself, among fake ranks."""
        return StandIn(ranks)

    def memory(
        self, config: Config, model: LanguageModel, ranks: int, on_gpu: bool, traced: Phases
    ) -> tuple[Phases, Phases]:
        """A rank's memory on its device and on the host, given that of the stand-in."""
        return traced, {phase: Usage() for phase in traced}

    def traffic(self, config: Config, sizes: Sizes, ranks: int) -> Traffic:
        """`--fit` orders settings by it, and it completes a stand-in of one rank."""
        return Traffic()


class SourceFiles(Protocol):
    """What an export takes over from the pretrained model that a run started from."""

    @property
    def others(self) -> Mapping[str, Path]:
        """Its small files, by name."""

    def keep(self, folder: Path) -> None:
        """Write a copy that `ModelKind.open_source` reads."""


class ModelKind:
    """Methods take the kind's own `model` section, unless they say `config`."""

    section: type[ModelSection]
    """Its keys. The default of `kind` is its name."""
    methods: tuple[str, ...] = ("bp", "mezo")
    """The values of `gradient.mode` that are defined for it."""
    has_linear_layers: bool = True
    """Which adapters and fp8 replace."""
    fixed_vocabulary: bool = False
    """Whether a packaged recipe's `model.vocab_size` stays when a tokenizer is named."""
    training_keys: tuple[str, ...] = ("dropout",)
    """Those that say how it is trained, and so do not come with `model.init_from`."""
    has_source: bool = False
    """Whether its exports are rebuilt on the model that the run started from."""

    @property
    def name(self) -> str:
        return str(self.section.model_fields["kind"].default)

    def build(self, section: Any, module: nn.Module | None) -> LanguageModel:
        """With its parameters on the meta device. `module` is what the caller gave to `train`."""
        raise NotImplementedError

    def refusals(self, config: Config) -> Iterable[str]:
        """Why it cannot run with these settings, each with a remedy."""
        return ()

    def describe(self, model: Any) -> Json | None:
        """transformers' config, for a model that the recipe alone does not define."""
        return None

    def from_description(self, section: Any, described: Json, kept: Path | None) -> ModelSection:
        """A section that builds what `describe` gave. `kept` holds the run's `SourceFiles`."""
        raise NotImplementedError

    def tokenizer(self, section: Any) -> str | None:
        """Where its own tokenizer may be."""
        return None

    def inherit(self, old: Any, new: Any) -> Any:
        """The section of a run whose `model.init_from` is the model `old`, of the same kind."""
        unstated = type(new).model_fields.keys() - new.model_fields_set - set(self.training_keys)
        return new.changed(**old.model_dump(include=unstated - {"init_from", "trust_remote_code"}))

    def convert(self, source: Config) -> ModelSection | None:
        """The section that computes what a model of another kind does, if it can be told."""
        return None

    def grow(self, old: Any, weights: TensorSource, new: Any, seed: int) -> TensorSource:
        """That run's first weights."""
        return weights

    def open_file(self, path: Path) -> tuple[ModelSection, TensorSource] | None:
        """A model that another program saved as one file, if this kind reads such files."""
        return None

    def open_pretrained(self, name: str) -> ModelSection | None:
        """The section for another program's folder, or a hub name, if this kind reads those."""
        return None

    def from_export(self, section: Any, folder: Path) -> ModelSection:
        """The section that builds an export, given the one that it records."""
        recorded: ModelSection = section
        return recorded

    def read_folder(self, model: LanguageModel, folder: str) -> TensorSource:
        """The weights of an export, or of what `open_pretrained` took."""
        from fsdp_trainer.storage.tensor_files import folder_tensors

        return folder_tensors(Path(folder))

    def open_source(self, section: Any, kept: Path | None = None) -> SourceFiles | None:
        """The copy in `kept`, or else the original that the section names."""
        return None

    def export(
        self, model: Any, weights: TensorSource, config: Config, source: Callable[[], Any]
    ) -> Export:
        """`source` opens the run's `SourceFiles`, or gives None."""
        made: Export = model.export(weights)
        return made

    def export_packed(self, model: Any, weights: TensorSource, config: Config) -> Export | None:
        """For `export --packed`, if it has such a form."""
        return None

    def peft_refusal(self, section: Any, model: Any, source: Callable[[], Any]) -> str | None:
        """Why peft, given the run's adapters and its base as saved, would not compute `model`."""
        return f"peft cannot adapt a {self.name} model"

    def at_progress(self, section: Any, progress: float) -> Any:
        """The section that stands for the model after this share of its run."""
        return section

    def costliest(self, section: Any) -> Any:
        """The section that `plan` takes for a model that changes during its run."""
        return section

    def at_depth(self, section: Any, depth: int) -> Any:
        """With that many blocks. `plan` traces the whole model if this does not change it."""
        return section.changed(n_layers=depth) if hasattr(section, "n_layers") else section

    def shallow(self, section: Any, depth: int, few: int) -> list[tuple[int, Any]]:
        """Models of about `few` blocks, whose costs sum to the whole one's under these factors."""
        small, larger = self.at_depth(section, few), self.at_depth(section, few + 1)
        return [(few + 1 - depth, small), (depth - few, larger)]


Entry = TypeVar("Entry", BackendKind, ModelKind)


class Registry(Mapping[str, Entry]):
    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}

    def register(self, entry: Entry) -> None:
        if self._entries.setdefault(entry.name, entry) is not entry:
            raise ValueError(f"{entry.name} is already registered.")

    def __getitem__(self, name: str) -> Entry:
        _import_entries()
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        _import_entries()
        return iter(sorted(self._entries))

    def __len__(self) -> int:
        _import_entries()
        return len(self._entries)


BACKENDS = Registry[BackendKind]()
MODELS = Registry[ModelKind]()


@cache
def _import_entries() -> None:
    for package in ("backends", "models", "research"):
        for file in Path(__file__).with_name(package).glob("*/__init__.py"):
            import_module(f"fsdp_trainer.{package}.{file.parent.name}")
    for plugin in metadata.entry_points(group="fsdp_trainer"):
        plugin.load()
