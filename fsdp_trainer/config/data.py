"""What to train on."""

from typing import Literal

from fsdp_trainer.config.base import BelowOne, Section, Size


class DataConfig(Section):
    train: str | None = None
    """A file, folder, glob or Hugging Face data set; `pydoc` is English that ships with Python."""
    val: str | None = None
    """Validation data, in the same forms. By default the validation files beside `train`."""
    subset: str | None = None
    """The configuration of a Hugging Face data set, such as `sample-10BT`."""
    split: str | None = None
    """The split of a Hugging Face data set to train on; `train` by default."""
    val_split: str | None = None
    """The split to validate on, of `val` or else of `train`; `validation` by default."""
    holdout: BelowOne = 0.0
    """With no validation data, the share of `train` to set aside, the same on every run."""
    tokenizer: str | None = None
    """`bytes`, or a Hugging Face name or folder. An `hf` model brings its own."""
    seq_len: Size = 1024
    """Tokens in a sequence."""
    shuffle: bool = True
    """Whether to shuffle, anew for each epoch. Recurrent models always read in order."""
    repeat: Literal["auto"] | bool = "auto"
    """Whether a run of steps or tokens starts over when data runs out. `auto`: token files and
    `pydoc` do, and other text ends the run."""
    text_column: str = "text"
    """The column or field that holds the text."""
    token_type: Literal["auto", "uint8", "uint16", "uint32", "int64"] = "auto"
    """The integers of a `.bin` file with no header. `auto` is uint16, unless they look wider."""
    isolate_documents: bool = False
    """Keep attention inside each document."""
