"""Defines the keys of the `hf` kind."""

from typing import Any, Literal

from fsdp_trainer.config.base import Count, ModelSection


class HFConfig(ModelSection):
    kind: Literal["hf"] = "hf"
    """Any causal language model of transformers."""
    path: str | None = None
    """A Hugging Face name, a folder, or a config.json (which gives random weights)."""
    config: dict[str, Any] = {}
    """Values that replace those in the model's config.json; with no `path`, all of it."""
    vocab_size: Count = 0
    """Rows of the embedding, which grows for added tokens. 0 keeps the model's own number."""
    pretrained: bool = True
    """False takes only the config from `path`, and starts from random weights."""
    fused_loss: bool = True
    """False computes whole logits with the model's own head, for heads that we cannot fuse."""
    balance: Literal["auto", "layers", "rows", "loss", "none"] = "auto"
    """`auto` balances an MoE's experts as its family does: by transformers' loss, which pools the
    layers, or by a bias. `layers` takes that loss in each layer, `rows` takes it in each row,
    and `loss` leaves a bias as it is."""
    trust_remote_code: bool = False
    """Allow the model's repository to run its own Python code."""
