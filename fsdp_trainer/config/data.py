"""What to train on."""

from typing import Literal

from fsdp_trainer.config.base import BelowOne, Section, Size


class DataConfig(Section):
    train: str | None = None
    """A file, folder, glob or Hugging Face data set; `pydoc` is English that ships with Python."""
    val: str | None = None
    """Validation data, in the same forms. By default the validation files beside `train`."""
    holdout: BelowOne = 0.0
    """With no `val`, the share of `train` to set aside for validation, the same on every run."""
    tokenizer: str | None = None
    """`bytes`, or a Hugging Face name or folder. An `hf` model brings its own."""
    seq_len: Size = 1024
    """Tokens in a sequence."""
    shuffle: bool = True
    """Whether to shuffle, anew for each epoch."""
    repeat: Literal["auto"] | bool = "auto"
    """Whether a run of steps or tokens starts over when data runs out. `auto`: token files do."""
    text_column: str = "text"
    """The column or field that holds the text."""
    isolate_documents: bool = False
    """Keep attention inside each document."""
