"""Defines the `data` section, which says what to train on."""

from typing import Annotated, Literal

from pydantic import Field

from fsdp_trainer.config.base import BelowOne, Count, Fraction, Positive, Section, Size


class ColumnsConfig(Section):
    prompt: str | None = None
    """Your name for the field `prompt`, such as `question`; `a.b` names a nested one."""
    completion: str | None = None
    """Your name for the field `completion`, such as `answer`."""
    messages: str | None = None
    """Your name for the list of messages."""
    system: str | None = None
    """Your name for the field that holds the system prompt."""
    chosen: str | None = None
    """Your name for a preference record's better answer."""
    rejected: str | None = None
    """Your name for its worse answer."""

    def named(self) -> dict[str, str]:
        """Returns the user's name for each field that has one."""
        return {field: name for field, name in self.model_dump().items() if name}


class SourceConfig(Section):
    path: str
    """The source, in any form that `data.train` takes."""
    weight: Positive = 1.0
    """Its share of the run's tokens, or under DPO of its pairs. Weights need not sum to 1."""
    val: str | None = None
    """Its validation data, as `data.val`."""
    subset: str | None = None
    """As `data.subset`."""
    split: str | None = None
    """As `data.split`."""
    val_split: str | None = None
    """As `data.val_split`."""
    revision: str | None = None
    """As `data.revision`."""
    text_column: str | None = None
    """By default `data.text_column`."""
    holdout: BelowOne | None = None
    """By default `data.holdout`."""


class DataConfig(Section):
    train: str | None = None
    """A file, folder, glob or Hugging Face data set; `pydoc` is English that ships with Python."""
    mix: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], SourceConfig] = {}
    """Several sources by name, in place of `train`."""
    val: str | None = None
    """Validation data, in the same forms. By default the validation files beside `train`."""
    subset: str | None = None
    """The configuration of a Hugging Face data set, such as `sample-10BT`."""
    split: str | None = None
    """The split of a Hugging Face data set to train on; `train` by default."""
    val_split: str | None = None
    """The split to validate on, of `val` or else of `train`; `validation` by default."""
    revision: str | None = None
    """The branch, tag or commit of a Hugging Face data set. A run records its commit here."""
    public_queries: bool = False
    """Whether URLs may have any query, such as `?id=7`. They are saved and printed with the run.
    A field that is named as a token, key or signature is still refused."""
    holdout: BelowOne = 0.0
    """With no validation data, the share of `train` to set aside, the same on every run."""
    tokenizer: str | None = None
    """`bytes`, or a Hugging Face name or folder. An `hf` model brings its own."""
    seq_len: Size = 1024
    """Tokens in a sequence."""
    shuffle: bool = True
    """Whether to shuffle, anew for each epoch. Recurrent models always read in order."""
    repeat: Literal["auto"] | bool = "auto"
    """Whether a run of steps or tokens starts over when data runs out. `auto`: token files,
    mixtures and `pydoc` do, and other text ends the run."""
    text_column: str = "text"
    """The column or field that holds the text; `doc.text` names a nested one."""
    columns: ColumnsConfig = ColumnsConfig()
    token_type: Literal["auto", "uint8", "uint16", "uint32", "int64"] = "auto"
    """The integers of a `.bin` file with no header. `auto` is uint16, unless they look wider."""
    isolate_documents: bool = False
    """Keep attention inside each document."""
    bos: Literal["auto"] | bool = "auto"
    """Whether each document of text begins with BOS. `auto`: if the tokenizer adds one."""
    bad_records: Count = 0
    """How many unreadable records the run may skip. Each is reported. A resume may raise it."""
    max_left_out: Fraction = 0.05
    """The share of a source's records that may be left out as empty or too long."""
    train_on: Literal["assistant", "all"] = "assistant"
    """Which tokens of a conversation are trained on."""
    chat_template: str | None = None
    """A chat template to use in place of the tokenizer's own."""

    def sources(self) -> dict[str, "DataConfig"]:
        """Returns each source of `mix` as if it were `train`, or else this config under ""."""
        found = {}
        for name, source in self.mix.items():
            own = source.model_dump(exclude={"path", "weight"})
            for key in ("text_column", "holdout"):
                if own[key] is None:
                    del own[key]
            found[name] = self.model_copy(update={**own, "train": source.path, "mix": {}})
        return found or {"": self}
