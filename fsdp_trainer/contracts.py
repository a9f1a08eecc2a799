"""The interfaces between components. They import this module, and never one another.

On every backend, the part of a tensor that a rank holds is one range of the flattened tensor: a
`Shard`. Initialisation, pretrained weights, optimizers and checkpoints all work on such ranges,
so none of them depends on how the model is sharded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fsdp_trainer.errors import UserError

IGNORE = -100
"""A target that is neither trained on nor counted."""

Shape = tuple[int, ...]
Json = dict[str, Any]
Carry = dict[str, Tensor]
"""Recurrent state: detached fp32 tensors whose first dimension is the batch's rows."""


# Batch and Output are named tuples because FSDP2 and ZeRO-3 look for tensors inside those.
class Batch(NamedTuple):
    """Rows of tokens, all [rows, length] and int64."""

    inputs: Tensor
    targets: Tensor | None
    """Already shifted, with IGNORE for no target. None asks for the next token's logits."""
    positions: Tensor | None = None
    """Counts from 0 at each row's and each document's start. Attention never crosses a 0."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        return Batch(
            change(self.inputs),
            None if self.targets is None else change(self.targets),
            None if self.positions is None else change(self.positions),
        )


class Output(NamedTuple):
    """A forward pass's result. Everything is a sum, so that batches can be split at will."""

    loss: Tensor | None
    """The head's fp32 loss, summed over targets; None when the batch had `targets=None`."""
    aux: Tensor | None = None
    """fp32 auxiliary loss, with its weight applied, summed over rows."""
    carry: Carry | None = None
    stats: dict[str, Tensor] | None = None
    """Detached counts, which are summed over micro-batches and ranks for `summarise`."""
    logits: Tensor | None = None
    """[rows, vocabulary] for the last position, only when the batch had `targets=None`."""


@dataclass(frozen=True)
class Shard:
    """Elements `start` to `stop` of the flattened tensor `name`, as a live, contiguous view."""

    name: str
    shape: Shape
    """The shape of the whole tensor."""
    start: int
    data: Tensor
    """May be empty. Optimizers get whole rows, shaped [local rows, *shape[1:]]."""
    sizes: tuple[int, ...] = ()
    """For an optimizer: each rank's count of elements, unless rows are cut as by `torch.chunk`."""

    @property
    def stop(self) -> int:
        return self.start + self.data.numel()


class TensorSource(Protocol):
    """Named tensors that can be read in ranges: a seed, a checkpoint, pretrained weights."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Returns a 1-D CPU tensor of any type. The caller does not change it."""


@dataclass(frozen=True)
class ParamGroup:
    """Trainable parameters that share a learning rate and a decay."""

    names: tuple[str, ...]
    weight_decay: float
    depth: int = 0
    """Blocks from the top: 0 for the last block and what follows it, the block count for what
    precedes the first. Always 0 in a run that does not treat depths differently."""
    block_matrices: bool = False
    """Matrices (or stacks of them) inside blocks, in a run that gives those to Muon."""
    lr_scale: float = 1.0


@dataclass(frozen=True)
class StepPlan:
    """Everything that the schedule decides for one optimizer step."""

    step: int
    """From 1."""
    progress: float
    """The share of the run that lies before this step, in [0, 1)."""
    lr: float
    rates: tuple[float, ...]
    """One learning rate for each ParamGroup; 0 for a frozen one."""
    rows: int
    length: int
    micro_rows: int
    measured: bool = False
    """Whether the step's record wants `Update.grad_norms`."""


@dataclass(frozen=True)
class Export:
    """A model as a Hugging Face folder holds it."""

    config: Json | None
    """transformers' config.json, or None for a model that only we can load."""
    tensors: Iterator[tuple[str, Tensor]]
    files: Mapping[str, Path] = field(default_factory=dict)
    """Other files to copy into the folder, by their path in it."""
    layout: Mapping[str, Mapping[str, Tensor]] | None = None
    """For each weight file, meta tensors that give its names, shapes and dtypes. Without a
    layout, tensors keep their dtypes and fill files in the order in which they come."""


class LoadBalancer(Protocol):
    """Spreads a mixture's tokens over its experts, from their counts in the whole global batch."""

    has_loss: bool

    @property
    def has_bias(self) -> bool: ...

    def in_step(
        self, rows: int, total: Callable[[Tensor], Tensor], only_counting: bool = False
    ) -> AbstractContextManager[None]:
        """Makes each forward pass inside it hand its counts to `total` for those of the step's
        `rows`, and `Output.aux` is its share of their loss.

        With `only_counting`, no output is used.
        """

    def update(self, stats: Mapping[str, Tensor], skipped: Tensor) -> None:
        """Moves the routers' biases, given the step's `Output.stats` summed over all ranks."""


class WeightRoles:
    """Tells optimizers and adapters about weights whose shapes would mislead them."""

    def is_matrix(self, name: str, shape: Shape) -> bool:
        """Says whether a weight is a matrix or a stack of them, which is what decay and
        Muon take."""
        return len(shape) >= 2

    def elementwise_weights(self) -> Collection[str]:
        """Returns the weights that have a matrix's shape but not its role, such as norms for each
        head."""
        return ()

    def bypassed_layers(self) -> Collection[str]:
        """Returns the linear layers that are never called, on which an adapter would not train."""
        return ()


class CarriesState:
    """Lets a model keep state from one forward pass to the next. By default it keeps none."""

    def initial_carry(self, rows: int) -> Carry | None:
        """Returns a recurrent model's zero state, on the CPU.

        Each row then continues the last step's.
        """
        return None

    def kv_cached_decoding(self) -> AbstractContextManager[bool]:
        """Gives True if the model has a key-value cache. Inside the context, each forward pass
        then continues the previous one, and takes only the new tokens."""
        return nullcontext(False)


class SplitsRows:
    """Lets a row be cut into documents, or over ranks. By default both are refused."""

    def check_isolation(self, length: int = 0) -> None:
        """Raises UserError unless `Batch.positions` keeps documents apart in such rows.

        Conversations share a row only in a model that overrides this.
        """
        raise UserError(f"{type(self).__name__} does not say that it keeps documents apart.")

    def check_sequence_split(self, ranks: int, length: int) -> None:
        """Raises UserError unless it computes the same with each row split over these ranks.

        Such a model passes its attention through `distributed.sequences.active_split`.
        """
        raise UserError(
            f"backend.context_parallel: {type(self).__name__} cannot split a sequence, because "
            "nothing says that its tokens meet only in attention. Set it to 1."
        )


class HasExperts:
    """Lets a mixture's experts be split over ranks and balanced. By default there are none."""

    def expert_layers(self) -> Sequence[nn.Module]:
        """Returns the modules whose parameters are all stacked by expert, and may be cut to some
        experts.

        Each is called as `layer(x, chosen, gates)`, with x [tokens, width] and the others
        [tokens, top_k], and returns the gated sum of the chosen experts' outputs.
        """
        return ()

    def load_balancer(self) -> LoadBalancer | None:
        """Returns the balancer of a mixture whose balancing is not a plain sum over rows."""
        return None


class StoredQuantised:
    """Lets frozen weights stay as a quantised checkpoint stores them. By default there is none."""

    stored_formats: Mapping[str, Any] = MappingProxyType({})
    """Each such weight's `packed.Format`. Until the files are at hand, it is a forecast."""

    def stored_parts(self) -> TensorSource | None:
        """Fetches the files, which settles `stored_formats`, and returns those weights' parts."""
        return None


class LanguageModel(nn.Module, WeightRoles, CarriesState, SplitsRows, HasExperts, StoredQuantised):
    """A model as the trainer sees it. It is built on the meta device and filled after sharding.

    It must work with fp32 parameters under autocast, and with 16-bit parameters without. A
    parameter is used only while the module that owns it, or its block, is being called, because
    FSDP2 and ZeRO-3 gather it for that call alone. Every trainable parameter takes part in every
    forward pass.

    A subclass writes `forward`, `blocks`, `initial_weights` and `flops_per_token`. What only some
    models have is in the five bases above, where each method has a default and stands alone.
    """

    vocab_size: int
    max_length: int | None = None
    stated_length: int | None = None
    """How many tokens lm-eval reads at once from its export, unless that is `data.seq_len`."""
    third_party: bool = False
    """True for third-party code, for which the rules above are checked at run time."""
    casts_early: bool = True
    """Whether its `nn.Linear` weights are only used under autocast, so may be cast beforehand."""
    has_grown_vocabulary: bool = False
    """Whether the recipe gives a pretrained embedding new rows."""

    def forward(self, batch: Batch, carry: Carry | None = None) -> Output:
        raise NotImplementedError

    def blocks(self) -> Sequence[nn.Module]:
        """Returns the repeated blocks, bottom first: units of sharding, checkpointing and
        compiling."""
        raise NotImplementedError

    def initial_weights(self, seed: int) -> TensorSource:
        """Returns the weights of a fresh run.

        They depend on the seed alone, never on the layout.
        """
        raise NotImplementedError

    def flops_per_token(self, length: int) -> float:
        """Counts forward and backward, without recomputation. It is called before sharding."""
        raise NotImplementedError

    def begin_step(self, stage: StepPlan) -> None:
        """Follows the schedule. The setting also holds for evaluation after that step."""

    def weights_changed(self) -> None:
        """Drops whatever was derived from the weights."""

    def summarise(self, stats: Mapping[str, Tensor]) -> Json:
        """Turns a step's summed `Output.stats` into metrics: numbers, or lists of them."""
        return {}

    def export(self, weights: TensorSource) -> Export:
        """Yields one tensor at a time, so that the whole model is never in memory."""
        tensors = (
            (name, weights.read(name, 0, math.prod(shape)).view(shape))
            for name, shape in weights.shapes.items()
        )
        return Export(None, tensors)


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass's work. The step's objective is the sum of `objective` over all ranks."""

    batch: Batch
    carry: Carry | None = None
    loss_weight: float = 1.0
    aux_weight: float = 1.0
    last: bool = True
    first_row: int = 0
    """Where this micro-batch begins in the step's global batch."""

    def objective(self, output: Output) -> Tensor:
        assert output.loss is not None
        loss = output.loss * self.loss_weight
        return loss if output.aux is None else loss + output.aux * self.aux_weight


@dataclass(frozen=True)
class Totals:
    """One rank's share of a step, still on the device. Summing over ranks gives the means."""

    loss: Tensor
    aux: Tensor | None
    stats: dict[str, Tensor]
    carry: Carry | None
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """The objective's own."""


@dataclass(frozen=True)
class Update:
    """What an optimizer step did: 0-d tensors, equal on all ranks."""

    grad_norm: Tensor
    skipped: Tensor
    """True if something was not finite, in which case no weight or state changed."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    grad_norms: Mapping[str, Tensor] = field(default_factory=dict)
    """Unlike the rest, this rank's own: the norm of its part of each gradient, in any one scale."""


class Optimizer(Protocol):
    """Updates this rank's shards in place, without synchronising with the GPU.

    All ranks call it with the same names in the same order, so it may communicate.
    """

    def update(
        self, grads: Mapping[str, Tensor], plan: StepPlan, divisor: Tensor, skip: Tensor
    ) -> None:
        """Steps the named parameters (maybe not all) on `grad / divisor`, and may overwrite
        `grads`.

        `divisor` (0-d fp32) undoes loss scaling and clips. If `skip` (0-d bool) is true, no weight
        or state changes, whatever the gradients hold.
        """

    def state(self) -> list[Shard]:
        """Returns all state, allocated from the start, named `<parameter>/<key>`; it is loaded in
        place.

        Names, whole shapes and meanings do not depend on the layout. AdamW's keys are `exp_avg`,
        `exp_avg_sq` and `step` (shape ()), and SGD's is `momentum_buffer`, as under ZeRO.
        """


class GradientFilter(Protocol):
    """Changes reduced gradients in place, before clipping."""

    def apply(self, grads: Mapping[str, Tensor], divisor: Tensor, skip: Tensor) -> None:
        """Changes `grads`, which carry the loss scale `divisor`, before and after.

        See `Optimizer.update`.
        """

    def state(self) -> list[Shard]: ...


class Backend(Protocol):
    """Owns the optimizer step: precision, accumulation, reduction, clipping, overflow, update."""

    model: LanguageModel

    def forward(self, micro: MicroBatch) -> Output:
        """Runs the model without gradients, in whichever mode (train or eval) the model is."""

    def backward(self, micro: MicroBatch, plan: StepPlan) -> Output:
        """Runs forward, then adds this micro-batch's gradient. All ranks call it equally often."""

    def update(self, plan: StepPlan) -> Update:
        """Applies the step's gradient, unless it or any rank's loss was not finite."""

    def weights(self) -> list[Shard]:
        """Returns this rank's part of the most precise copy of every weight."""

    def weights_changed(self) -> None:
        """Makes later passes see what was written into `weights()`. All ranks call it."""

    def load_weights(self, source: TensorSource) -> None: ...

    def optimizer_state(self) -> list[Shard]:
        """Returns everything else that a resume needs from the backend, the loss scale included."""

    def load_optimizer_state(self, source: TensorSource) -> None: ...

    def close(self) -> None: ...


Accumulate = Callable[[Callable[[MicroBatch], Output]], Totals]
"""Runs a function over this rank's micro-batches of the step, with the same random seeds and
carries each time it is called. It raises `Interrupted` between them if the run is to stop."""


class Interrupted(Exception):
    """All ranks agreed to stop in the middle of a step. The weights must be the last step's."""


class GradientMethod(Protocol):
    def step(
        self, backend: Backend, plan: StepPlan, accumulate: Accumulate
    ) -> tuple[Totals, Update]: ...


class DataSource(Protocol):
    """The run's global batches, in an order that mentions neither ranks nor micro-batches."""

    def read(self, rows: int, length: int) -> Batch | None:
        """Returns the next global batch, on the CPU, or None once the data has run out."""

    def cursor(self) -> Json:
        """Returns a small, cheap snapshot of the position, which later reads do not change."""

    def seek(self, cursor: Json) -> None: ...

    def metrics(self) -> Json:
        """Returns counts so far, such as `tokens/NAME`, for the step's `train` record."""

    def fingerprint(self) -> Json:
        """Returns what must be unchanged on resume, keyed by the setting that the error names."""

    def tokens_per_epoch(self) -> int:
        """Counts the input positions in one pass.

        That is slow for text: only `train.epochs` asks.
        """


class Tokenizer(Protocol):
    vocab_size: int
    eos_id: int
    bos_id: int | None
    adds_bos: bool
    """Whether the tokenizer by default begins a text with `bos_id`."""

    def encode(self, texts: Sequence[str]) -> list[Any]:
        """Returns one 1-D integer numpy array for each text, with no special token added."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def save(self, folder: str) -> None:
        """Writes files that transformers' AutoTokenizer loads."""


@dataclass(frozen=True)
class Record:
    """A `train`, `eval`, `sample`, `rollback` or `diverged` record. All hold `tokens`."""

    kind: str
    step: int
    values: Mapping[str, Any]


class Sink(Protocol):
    def write(self, record: Record) -> None: ...

    def close(self) -> None: ...


DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "bf16_pure": torch.bfloat16,
    "fp8": torch.bfloat16,
    "fp8_pure": torch.bfloat16,
}
"""The type that each precision computes in, but for the products that are fp8."""
