"""Defines the `adapter` section."""

from typing import Literal, Self

from pydantic import model_validator

from fsdp_trainer.config.base import BelowOne, Count, Positive, Section, Size


class AdapterConfig(Section):
    kind: Literal["none", "lora", "dora"] = "none"
    """Train low-rank adapters on a frozen model."""
    init_from: str | None = None
    """The peft folder that gives the adapters their first weights. `model.init_from=FOLDER` sets
    it, with the keys below."""
    base: Literal["full", "nf4"] = "full"
    """How the blocks' frozen matrices are held. `nf4` is QLoRA, at 4.25 bits a weight."""
    rank: Size = 64
    """Rank of each adapter."""
    expert_rank: Count = 8
    """Rank of each expert's adapter in a stack; 0 leaves the stacks frozen. Unless it is set, it
    is the smaller of 8 and `rank`."""
    alpha: Positive = 128.0
    """The update is scaled by alpha / rank, an expert's too. Unless set, it is twice the rank."""
    dropout: BelowOne = 0.0
    """Dropout on an adapter's input."""
    targets: tuple[str, ...] = ()
    """Names of the layers to adapt, such as q_proj. By default every linear layer and stack of
    experts in a block, but no router."""
    sizes: tuple[tuple[str, Size, Positive], ...] = ()
    """[name, rank, alpha] of the targets that differ from the rest. The first match counts."""
    tokens: Literal["auto"] | tuple[Count, ...] = "auto"
    """Ids whose rows of the embedding and head are trained too. `auto` takes added tokens, and
    special tokens of the data or its chat template that the base model never learnt."""

    @model_validator(mode="after")
    def _follow_the_rank(self) -> Self:
        if "alpha" not in self.model_fields_set:
            vars(self)["alpha"] = 2.0 * self.rank  # It stays unset, and so follows a later rank.
        if "expert_rank" not in self.model_fields_set:
            vars(self)["expert_rank"] = min(self.expert_rank, self.rank)
        return self

    @property
    def names_blocks(self) -> bool:
        """Says whether some blocks may have other adapters than the rest."""
        names = (*self.targets, *(name for name, _, _ in self.sizes))
        return any(part.isdecimal() for name in names for part in name.split("."))

    @property
    def token_ids(self) -> tuple[int, ...]:
        """Returns the ids in order, or none until a run has resolved `auto`."""
        return () if self.tokens == "auto" else tuple(sorted(set(self.tokens)))
