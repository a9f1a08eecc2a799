"""Defines the root of a recipe, and the sections that belong to the loop and the backends."""

from functools import cache, reduce
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.config.base import Count, ModelSection, NonNegative, Positive, Section, Size
from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.config.gradient import GradientConfig
from fsdp_trainer.config.objective import ObjectiveConfig
from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.registry import BACKENDS, MODELS

DEFAULT_KIND = "gpt"


def _model_section(value: Any) -> Any:
    if isinstance(value, ModelSection):
        return value
    kind = str(value.get("kind")) if isinstance(value, dict) else ""
    if kind not in MODELS:
        raise ValueError(f"model.kind must be one of {', '.join(MODELS)}")
    return MODELS[kind].section.model_validate(value)


def backend_names() -> Any:
    """Returns the type of `backend.name`, which grows with the registry."""
    return Literal[("auto", *BACKENDS)]


@cache
def _validator(annotation: Any) -> TypeAdapter[str]:
    return TypeAdapter(annotation)


def _backend_name(value: Any) -> str:
    return _validator(backend_names()).validate_python(value)


class BackendConfig(Section):
    name: Annotated[str, BeforeValidator(_backend_name)] = "auto"
    """`auto` is `ddp`, which is also one process. It is `fsdp2` with `offload=all` or a split, or
    on several GPUs unless `ddp` fits and is faster, and `zero2` with `offload=optimizer`."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What lives in host memory: optimizer state, or parameters too."""
    resident_blocks: Count = 0
    """With `offload=all`, how many blocks stay on the GPU with their gradients and state."""
    reshard: bool = True
    """Whether FSDP2 frees a block's gathered weights between its forward and backward pass."""
    shard_size: Size | Literal["node"] | None = None
    """Hybrid sharding: FSDP2 shards within groups of this many ranks. By default over all."""
    expert_parallel: Size = 1
    """Ranks over which each layer's experts are split. Tokens travel to them."""
    context_parallel: Size = 1
    """Ranks over which each sequence is split."""
    cpu_adam: bool = True
    """Whether ZeRO with offload uses DeepSpeed's CPU Adam, if it can be built, or torch's."""
    deepspeed: dict[str, Any] = {}
    """DeepSpeed's JSON, as `--deepspeed` reads it."""

    @property
    def label(self) -> str:
        """Returns its name and its mode, for a message."""
        modes = [f"offload {self.offload}"] * (self.offload != "none")
        if self.offload == "all" and self.resident_blocks:
            modes.append(f"resident blocks: {self.resident_blocks}")
        modes += [f"experts over {self.expert_parallel} ranks"] * (self.expert_parallel > 1)
        modes += [f"sequences over {self.context_parallel} ranks"] * (self.context_parallel > 1)
        return f"{self.name} ({', '.join(modes)})" if modes else self.name

    @property
    def splits(self) -> bool:
        return self.expert_parallel > 1 or self.context_parallel > 1


class TrainConfig(Section):
    steps: Size | None = None
    """The run's length in optimizer steps."""
    tokens: Size | None = None
    """The run's length in tokens, rounded up to whole steps."""
    epochs: Positive | None = None
    """The run's length in passes over the data."""
    continue_from: str | None = None
    """A run or checkpoint whose weights and optimizer state start this run, as its next stage."""
    stop_after: Size | None = None
    """Save and stop after this step; the schedule is unchanged."""
    global_batch: Size = 8
    """Sequences in an optimizer step, over all ranks."""
    micro_batch: Size = 1
    """Most sequences in a forward pass on one rank. Accumulation is derived."""
    length_growth: bool = False
    """Train at 1/8, 1/4, 1/2 and all of `data.seq_len` in turn, with constant tokens a step."""
    max_skipped: Size = 25
    """The run has diverged once this many steps in a row were skipped for non-finite values."""
    spike_size: NonNegative = 2.0
    """A loss this far above the lowest running mean so far is a spike; 0 for no limit."""
    spike_steps: Size = 100
    """The run has diverged once a spike has lasted this many steps and the weights are worse."""
    rollbacks: Count = 0
    """How often a run that diverges may go back to a good checkpoint and skip that data."""
    hang_minutes: Annotated[float, Field(ge=0, le=1e6)] = 10
    """End the run, and name the rank, once the others have waited this long for it; 0 for never."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if sum(length is not None for length in (self.steps, self.tokens, self.epochs)) > 1:
            raise ValueError("set only one of train.steps, train.tokens and train.epochs")
        return self


class CheckpointConfig(Section):
    every: Count = 1000
    """Steps between checkpoints; 0 for none but the last."""
    every_tokens: Count = 0
    """Also save each time this many tokens have passed."""
    every_minutes: NonNegative = 0
    """Also save when this long has passed since the last save."""
    keep: Count = 3
    """How many to keep, besides the one with the lowest validation loss; 0 keeps all."""
    background: Literal["auto"] | bool = "auto"
    """Write from a copy while training goes on. `auto`: on a GPU, if the host has room."""


class EvalConfig(Section):
    every: Count = 500
    """Steps between evaluations, besides the one at the end; 0 for none."""
    tokens: Size | None = None
    """Most tokens to evaluate. By default 131,072 during training, and all for `eval`."""
    prompt: str | None = None
    """Continue this text after each evaluation."""
    sample_tokens: Size = 200
    """Length of that continuation."""
    tasks: tuple[str, ...] = ()
    """lm-eval's task names or YAML files, scored at each evaluation, and always at the end."""


class LogConfig(Section):
    every: Count = 10
    """Steps between records, besides the first and the last; 0 for none."""
    wandb: str | None = None
    """The wandb project; off when unset."""
    tensorboard: bool = False
    """Write TensorBoard's event files into the run folder."""
    block_norms: bool = True
    """Add each block's gradient and update norm to the records."""
    profile_steps: Count = 0
    """Write a torch profiler trace of this many steps, after two of warm-up."""


class MemoryConfig(Section):
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.85
    """The usable share of a card, for `--fit` and as the cap on a GPU's allocator."""
    host_cache_mib: Count | Literal["auto"] = "auto"
    """Freed host memory to keep for reuse. It speeds up a CPU, and may add as much to the peak.
    On a CPU `auto` is a tenth of what the run needs, or up to 128 MiB if that is more. On a GPU it
    is nothing."""


class Config(Section):
    version: Literal[3] = 3
    """The format of this file. A file of an earlier version is upgraded as it is read."""
    out: str | None = None
    """The run folder. By default a new one under runs/."""
    seed: Count = 0
    """Decides initial weights, data order, dropout and rounding."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a CUDA or ROCm card if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "bf16_pure", "fp8", "fp8_pure"] = "auto"
    """`bf16` and `fp16` keep fp32 master weights; `bf16_pure` rounds updates stochastically.
    `fp8` and `fp8_pure` are `bf16` and `bf16_pure` with the blocks' matrix products in fp8."""
    compile: Literal["auto"] | bool = "auto"
    """Compile each block. `auto` does if there is a compiler and the run is long enough."""
    kernels: Literal["auto", "fused", "plain"] = "auto"
    """`auto` takes the forms that suit the device. `fused` takes a GPU's on any device, and fails
    if one does not build. `plain` takes uncompiled PyTorch for all of them."""
    recompute: Literal["none", "selective", "full", "offload"] = "none"
    """Recompute in the backward pass: all but matrix products and attention, or whole blocks.
    `offload` is `full` with each block's input in host memory."""
    model: Annotated[Any, BeforeValidator(_model_section)] = Field(
        default_factory=lambda: MODELS[DEFAULT_KIND].section()
    )
    adapter: AdapterConfig = AdapterConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    gradient: GradientConfig = GradientConfig()
    backend: BackendConfig = BackendConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    memory: MemoryConfig = MemoryConfig()

    @property
    def base_precision(self) -> str:
        """Returns the precision of everything but the products that are fp8."""
        return self.precision.replace("fp8", "bf16")

    def data_ranks(self, world_size: int) -> int:
        """Counts the ranks that take different rows. Those that split a sequence count as one."""
        return max(1, world_size // self.backend.context_parallel)

    def accumulation(self, world_size: int) -> int:
        """Micro-batches in a step on each rank."""
        return -(-self.train.global_batch // (self.data_ranks(world_size) * self.train.micro_batch))

    def at(self, key: str) -> Any:
        """Returns the value of a dotted key."""
        return attrgetter(key)(self)

    def changed(self, changes: dict[str, Any]) -> "Config":
        """Returns a validated copy with some dotted keys replaced."""
        # Some settings defer to a stored model unless they were stated, so that is kept too.
        tree = self.model_dump(exclude_unset=True)
        tree.setdefault("model", {})["kind"] = self.model.kind
        for key, value in changes.items():
            *sections, leaf = key.split(".")
            reduce(lambda part, name: part.setdefault(name, {}), sections, tree)[leaf] = value
        return Config.model_validate(tree)
