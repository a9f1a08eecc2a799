"""The backends, gradient methods and kinds of model.

Each is one folder with one entry, in its `__init__.py`. Reading a recipe reads the entries, so they
import torch only inside their methods. Another package adds a backend or a model with `register`,
from a module that it names as an entry point of the group `fsdp_trainer` if the command line is to
know it too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from fsdp_trainer.costs import Phases, Sizes, StandIn, Traffic, Usage, is_large

if TYPE_CHECKING:
    from torch import nn

    from fsdp_trainer.backends.setup import Setup
    from fsdp_trainer.config.base import ModelSection
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import (
        Backend,
        Export,
        GradientMethod,
        Json,
        LanguageModel,
        ParamGroup,
        TensorSource,
    )


class Ability(Enum):
    """Each value says why a backend without the ability refuses."""

    OFFLOAD_OPTIMIZER = "it keeps no 16-bit weights apart from those that it updates"
    OFFLOAD_ALL = "it cannot offload parameters"
    HYBRID = "it has no hybrid sharding"
    MATRICES = "its optimizer sees flat slices, not matrices"
    OWN_STEP = "DeepSpeed always keeps a master copy of the weights"
    FP8 = "DeepSpeed has no fp8 precision, and torchao's layers are made for torch's own engines"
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
    can_keep_blocks: bool = False
    """Whether it heeds `backend.resident_blocks`."""
    can_map: bool = False
    """Whether it keeps `Setup.mapped` in place of copies on the host."""

    def make(self, model: LanguageModel, setup: Setup) -> Backend:
        """Gives the meta model empty storage. The weights are loaded afterwards."""
        raise NotImplementedError

    def can(self, ability: Ability, world_size: int) -> bool:
        return ability in self.abilities

    def maps_weights(self, config: Config, on_gpu: bool) -> bool:
        """Tells whether a large model's frozen weights stay in their files during this run."""
        on_host = not on_gpu or config.backend.offload == "all"
        has_files = bool(config.model.init_from) or isinstance(MODELS[config.model.kind], HasSource)
        return self.can_map and on_host and has_files and config.adapter.kind != "none"

    def mapped_bytes(self, config: Config, sizes: Sizes, ranks: int, on_gpu: bool) -> int:
        """Returns how much of a rank's host memory the system may take back, and read again."""
        maps = self.maps_weights(config, on_gpu) and is_large(sizes.total - sizes.trainable)
        return (sizes.streamed(config) if on_gpu else sizes.held).frozen_bytes(config) * maps

    def layouts(self, world_size: int) -> dict[str, Json]:
        """Returns its modes by label, as `backend` sections, for `check` to compare."""
        offloads = [mode for mode, ability in OFFLOADS.items() if self.can(ability, world_size)]
        return {self.name: {"name": self.name}} | {
            f"{self.name}, offload {mode}": {"name": self.name, "offload": mode}
            for mode in offloads
        }

    def stand_in(self, config: Config, ranks: int) -> StandIn:
        """Returns what `plan` traces: by default the backend itself, among fake ranks."""
        return StandIn(ranks)

    def memory(
        self, config: Config, model: LanguageModel, ranks: int, on_gpu: bool, traced: Phases
    ) -> tuple[Phases, Phases]:
        """Returns a rank's memory on its device and on the host, given that of the stand-in."""
        return traced, {phase: Usage() for phase in traced}

    def traffic(self, config: Config, sizes: Sizes, ranks: int) -> Traffic:
        """Returns the bytes that a rank moves, which order `--fit` and complete a stand-in."""
        return Traffic()


class MethodKind:
    """A way to get from a step's micro-batches to its update, named by `gradient.mode`."""

    name: str
    needs: Ability | None = None
    """What a backend must be able to do for it."""
    needs_optimizer: bool = True
    """False if it moves the weights itself, so that no gradient is stored or sent."""
    compiles: bool = True
    """Whether `compile=auto` may compile the model."""
    finite_differences: bool = False
    """Whether it measures small differences between outputs, which fp8 rounds away."""
    whole_rows: str = ""
    """Why it cannot work when a rank has only a stretch of each row, if it cannot."""

    def make(
        self, config: Config, model: LanguageModel, groups: Sequence[ParamGroup]
    ) -> GradientMethod:
        """Returns the method for one run. It is called before a backend takes the model."""
        raise NotImplementedError

    def refusals(self, config: Config) -> Iterable[str]:
        """Yields each reason why it cannot run with these settings, with a remedy."""
        return ()


class ModelKind:
    """A kind of model, named by `model.kind`. A new one needs only `section` and `build`.

    Methods take the kind's own `model` section, unless they say `config`. What only some kinds
    can do is in the protocols below, which such a kind lists among its bases.
    """

    section: type[ModelSection]
    """Its keys. The default of `kind` is its name."""
    has_linear_layers: bool = True
    """Whether it has layers that adapters and fp8 can replace."""
    fixed_vocabulary: bool = False
    """Whether a packaged recipe's `model.vocab_size` stays when a tokenizer is named."""
    training_keys: tuple[str, ...] = ("dropout",)
    """The keys that say how it is trained, and so do not come with `model.init_from`."""

    @property
    def name(self) -> str:
        return str(self.section.model_fields["kind"].default)

    def build(self, section: Any, module: nn.Module | None) -> LanguageModel:
        """Returns the model on the meta device. `module` is what the caller gave to `train`."""
        raise NotImplementedError

    def refusals(self, config: Config) -> Iterable[str]:
        """Yields each reason why it cannot run with these settings, with a remedy."""
        return ()

    def inherit(self, old: Any, new: Any) -> Any:
        """Returns the section of a run whose `model.init_from` is `old`, of the same kind."""
        unstated = type(new).model_fields.keys() - new.model_fields_set - set(self.training_keys)
        return new.changed(**old.model_dump(include=unstated - {"init_from", "trust_remote_code"}))

    def convert(self, source: Config) -> ModelSection | None:
        """Returns the section that computes what a model of another kind does, if there is one."""
        return None

    def grow(self, old: Any, weights: TensorSource, new: Any, seed: int) -> TensorSource:
        """Returns the first weights of a run that starts from the `weights` of the model `old`."""
        return weights

    def export(
        self, model: Any, weights: TensorSource, config: Config, source: Callable[[], Any]
    ) -> Export:
        """Returns what `export` writes. `source` opens the run's `SourceFiles`, or gives None."""
        made: Export = model.export(weights)
        return made

    def peft_refusal(self, section: Any, model: Any, source: Callable[[], Any]) -> str | None:
        """Says why peft, given the run's adapters and its saved base, would not compute `model`."""
        return f"peft cannot adapt a {self.name} model"


@runtime_checkable
class Described(Protocol):
    """A kind whose recipe alone does not define the model, so checkpoints describe it."""

    def describe(self, model: Any) -> Json | None:
        """Returns transformers' config for the model, if it has one."""

    def from_description(self, section: Any, described: Json, kept: Path | None) -> ModelSection:
        """Returns a section that builds what `describe` gave. `kept` holds the `SourceFiles`."""


class SourceFiles(Protocol):
    """What an export takes over from the pretrained model that a run started from."""

    @property
    def others(self) -> Mapping[str, Path]:
        """Maps the names of its small files to their places."""

    def keep(self, folder: Path) -> None:
        """Writes a copy that `HasSource.open_source` reads."""


@runtime_checkable
class HasSource(Protocol):
    """A kind that starts from a pretrained folder, and rebuilds its exports on that folder."""

    def open_pretrained(self, name: str) -> ModelSection:
        """Returns the section for another program's folder, or a hub name."""

    def from_export(self, section: Any, folder: Path) -> ModelSection:
        """Returns the section that builds an export, given the one that the export records."""

    def read_folder(self, model: LanguageModel, folder: str) -> TensorSource:
        """Returns the weights of an export, or of what `open_pretrained` took."""

    def tokenizer(self, section: Any) -> str | None:
        """Returns the place where the model's own tokenizer may be."""

    def open_source(self, section: Any, kept: Path | None = None) -> SourceFiles | None:
        """Opens the copy in `kept`, or else the original that the section names."""


@runtime_checkable
class OpensFiles(Protocol):
    """A kind that reads a model which another program saved as one file."""

    def open_file(self, path: Path) -> tuple[ModelSection, TensorSource]: ...


@runtime_checkable
class Packs(Protocol):
    """A kind that has a smaller form, for `export --packed`."""

    def export_packed(self, model: Any, weights: TensorSource, config: Config) -> Export: ...

    def unpack(self, weights: TensorSource) -> TensorSource:
        """Returns an export's weights in full, whether or not they were packed."""


@runtime_checkable
class Scheduled(Protocol):
    """A kind whose model changes during its run."""

    def at_progress(self, section: Any, progress: float) -> Any:
        """Returns the section that stands for the model after this share of its run."""

    def costliest(self, section: Any) -> Any:
        """Returns the section that `plan` predicts."""


@runtime_checkable
class HasDepth(Protocol):
    """A kind that `plan` can trace with few blocks. It traces any other model whole."""

    def at_depth(self, section: Any, depth: int) -> Any:
        """Returns the section with that many blocks."""
        return section.changed(n_layers=depth)

    def shallow(self, section: Any, depth: int, few: int) -> list[tuple[int, Any]]:
        """Returns sections of about `few` blocks, with factors that sum them to the whole model."""
        small, larger = self.at_depth(section, few), self.at_depth(section, few + 1)
        return [(few + 1 - depth, small), (depth - few, larger)]


Entry = TypeVar("Entry", BackendKind, MethodKind, ModelKind)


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
METHODS = Registry[MethodKind]()
MODELS = Registry[ModelKind]()


@cache
def _import_entries() -> None:
    import_module("fsdp_trainer.gradients")
    for package in ("backends", "models", "research"):
        for file in Path(__file__).with_name(package).glob("*/__init__.py"):
            import_module(f"fsdp_trainer.{package}.{file.parent.name}")
    for plugin in metadata.entry_points(group="fsdp_trainer"):
        plugin.load()
