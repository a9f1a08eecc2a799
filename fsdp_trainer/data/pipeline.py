"""Joins the stages that one source needs: from its files to its rows."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from fsdp_trainer.config.data import DataConfig, SourceConfig
from fsdp_trainer.contracts import Json, Tokenizer
from fsdp_trainer.data import hub, packing
from fsdp_trainer.data.chat.fields import ConversationFields, holds_conversations
from fsdp_trainer.data.chat.pairs import PairStream, pair_corpus
from fsdp_trainer.data.chat.source import ConversationRows, ConversationStream
from fsdp_trainer.data.documents import Corpus, Parser
from fsdp_trainer.data.fields import TextField
from fsdp_trainer.data.files import digest
from fsdp_trainer.data.formats import holds_tokens, open_reader
from fsdp_trainer.data.formats.builtin import BUILT_IN
from fsdp_trainer.data.held_back import Reserved, require_distinct, training_files
from fsdp_trainer.data.loader import ValidationLoader
from fsdp_trainer.data.manifest import manifests
from fsdp_trainer.data.rows import Order, RowSource
from fsdp_trainer.data.selection import Selection, in_order, listing
from fsdp_trainer.data.sources import Location
from fsdp_trainer.data.tokenizer import choose_bos, identity
from fsdp_trainer.data.tokens import TextStream, TokenFiles, TokenRange, Tokens
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

Stream = TextStream | ConversationStream


def key_of(name: str, leaf: str) -> str:
    """Returns the setting that stands for `data.<leaf>` in the source `name` of a mixture."""
    own = "path" if leaf == "train" else leaf
    return f"data.mix.{name}.{own}" if name and own in SourceConfig.model_fields else f"data.{leaf}"


@dataclass(frozen=True)
class Pipeline:
    """`config` is the source's own, with `train` set."""

    name: str
    config: DataConfig
    tokenizer: Tokenizer | None = None
    vocab_size: int = 0
    lanes: bool = False
    # Whether the model can keep packed conversations apart. Finding out may take a trial.
    isolates: Callable[[], bool] = lambda: True
    pairs: bool = False

    def key(self, leaf: str) -> str:
        return key_of(self.name, leaf)

    @cached_property
    def files(self) -> Selection:
        config = self.config
        assert config.train
        source = Location(config.train, self.key("train"), config.subset, config.revision)
        return source.training(config.split, None if config.val else config.val_split)

    @cached_property
    def reserved(self) -> Reserved:
        """Lists its validation files, whether or not the run evaluates."""
        with suppress(UserError):  # Opening them will say why, if the run needs them.
            if self.config.val:
                return {self.key("val"): self._val_files(announce=False)}
            if self.config.train:
                return {f"the split or names of {self.key('train')}": self.files.val}
        return {}

    def training_files(self, reserved: Reserved) -> list[str]:
        return training_files(self.files, reserved, self.key("train"))

    @property
    def holdout(self) -> float:
        """Returns the share that is set aside, which validation files make needless."""
        return 0.0 if self.config.val or self.files.val else self.config.holdout

    def _val_files(self, announce: bool) -> list[str]:
        config = self.config
        assert config.val
        same = (
            (config.subset, config.revision) if config.train in (None, config.val) else (None, None)
        )
        source = Location(config.val, self.key("val"), *same)
        return source.validation(config.val_split, announce)

    def _token_files(self, key: str, paths: Sequence[str]) -> TokenFiles:
        config, tokenizer = self.config, self.tokenizer
        eos_id, expected = (tokenizer.eos_id, config.tokenizer) if tokenizer else (None, None)
        recorded = manifests(paths, [spec for spec in (config.train, config.val) if spec])
        wanted = identity(tokenizer) if tokenizer and recorded else None
        for folder, manifest in recorded.items():
            made = manifest.tokenizer
            if wanted is None:
                wanted, eos_id, expected = made.identity, made.eos_id, made.name
            if made.identity != wanted:
                raise UserError(
                    f"{key}: {folder} was prepared with the tokenizer {made.name}, but this run "
                    f"uses {expected or 'another'}.\nSet data.tokenizer={made.name} if the model "
                    "allows it, or run `prepare` again with the run's tokenizer."
                )
            if tokenizer and not manifest.inputs.get("--bos") and self._bos_id() is not None:
                if config.bos is True:
                    raise UserError(
                        f"data.bos=true, but {folder} was prepared with no BOS.\n"
                        "Run `prepare` again with --bos true, or set data.bos=false."
                    )
                logger.warning("%s was prepared with no BOS. To add it, `prepare` again.", folder)
        tokens = TokenFiles(paths, self.vocab_size, config.token_type, eos_id)
        if config.isolate_documents and not tokens.knows_ends:
            raise UserError(
                f"data.isolate_documents: nothing says which token ends a document in {paths[0]}.\n"
                "Set data.tokenizer to the tokenizer that wrote it."
            )
        return tokens

    def _bos_id(self) -> int | None:
        assert self.tokenizer
        return choose_bos(self.tokenizer, self.config.bos)

    @property
    def _chat_fields(self) -> ConversationFields:
        chosen = "text_column" in self.config.model_fields_set
        return ConversationFields(self.config.text_column, self.config.columns, chosen)

    def holds_conversations(self, paths: Sequence[str]) -> bool:
        return not holds_tokens(paths[0]) and holds_conversations(paths[0], self._chat_fields)

    def _open(self, key: str, paths: Sequence[str], holdout: float, held: bool) -> Tokens | Stream:
        """Opens the files; with a `holdout` share, that share if `held` and else the rest."""
        config = self.config
        data: Tokens | Stream
        name = "held-out data" if held else key
        if self.pairs:
            corpus = pair_corpus(key, paths, config, self.tokenizer, holdout, held)
            assert self.tokenizer
            data = PairStream(corpus, self.tokenizer, self.vocab_size, config, name, alone=False)
            empty = corpus.is_empty()
        elif holds_tokens(paths[0]):
            whole = self._token_files(key, paths)
            cut = len(whole) - round(len(whole) * holdout)
            data = TokenRange(whole, cut, len(whole)) if held else TokenRange(whole, 0, cut)
            empty = len(data) < 2
        elif self.tokenizer is None:
            raise UserError(
                f"{key}: {paths[0]} is text, and data.tokenizer is not set.\n"
                "Set it to `bytes`, or to a Hugging Face name or folder."
            )
        else:
            is_chat = self.holds_conversations(paths)
            parser: Parser = self._chat_fields if is_chat else TextField(config.text_column)
            readers = [open_reader(path, parser.columns) for path in paths]
            corpus = Corpus(readers, parser, holdout, held, config.bad_records)
            reading = (corpus, self.tokenizer, self.vocab_size)
            if is_chat:
                data = ConversationStream(*reading, config, name, alone=not self.isolates())
            else:
                data = TextStream(*reading, self._bos_id())
            empty = corpus.is_empty()
        if empty and holdout:
            raise UserError(
                f"{self.key('holdout')}={holdout} leaves nothing of {config.train} to "
                f"{'validate' if held else 'train'} on.\nChange it, or give more data."
            )
        if empty:
            raise UserError(f"{key}: {paths[0]} is empty. Check the path and data.text_column.")
        return data

    def repeats(self, repeat: bool | None) -> bool:
        """With no `repeat`, it depends on the kind of data."""
        if repeat is None:
            return self.config.train in BUILT_IN or holds_tokens(self.files.train[0])
        return repeat

    def training(
        self, seed: int, repeat: bool | None, reserved: Reserved
    ) -> tuple[RowSource, Callable[[], Json]]:
        """Returns the rows, and their fingerprint."""
        config, found, paths = self.config, self.files, self.training_files(reserved)
        unused = in_order(set(found.train) - set(paths))
        if found.val_was_matched:
            unused += found.val
        if unused:
            logger.info(
                "%s: not training on the validation files %s", self.key("train"), listing(unused)
            )
        holdout = self.holdout
        if holdout:
            require_distinct(paths, self.key("holdout"))
        data = self._open(self.key("train"), paths, holdout, held=False)
        repeat = self.repeats(repeat)
        shuffle = config.shuffle and not self.lanes
        key, limit = self.key("train"), config.max_left_out
        order = Order(config.seq_len, seed if shuffle else None, self.lanes, repeat, key, limit)

        def fingerprint() -> Json:
            facts: Json = {"holdout": holdout, "seq_len": config.seq_len, "shuffle": shuffle}
            if isinstance(data, Stream):
                facts["train"], facts["tokenizer"] = data.corpus.digest(), identity(data.tokenizer)
                facts["text_column"] = config.text_column
                facts |= (
                    {"bos": data.bos_id is not None}
                    if isinstance(data, TextStream)
                    else data.encoder.identity() | {"columns": config.columns.named()}
                )
            else:
                facts["train"] = digest(paths)
                facts["token_type"] = config.token_type.replace("auto", "uint16")
            if config.revision:
                facts["revision"] = hub.commit_of(paths[0])
            if self.pairs:
                facts["pairs"] = True
            return {"seed": order.seed, **{self.key(key): fact for key, fact in facts.items()}}

        if isinstance(data, ConversationStream):
            return ConversationRows(data, order), fingerprint
        return packing.PackedRows(data, order, config.isolate_documents), fingerprint

    def validation(self, reserved: Callable[[], Reserved]) -> ValidationLoader | None:
        """Opens `val`, else the validation files beside `train`, else its held-out share."""
        config, key, holdout = self.config, self.key("val"), 0.0
        if config.val:
            paths = self._val_files(announce=True)
        elif config.train and (paths := self.files.val):
            logger.info("%s: validating on %s", self.key("train"), listing(paths))
        elif config.train and config.holdout:
            key, paths, holdout = self.key("train"), self.training_files(reserved()), config.holdout
        else:
            return None
        data = self._open(key, paths, holdout, held=holdout > 0)
        if isinstance(data, ConversationStream):
            data.require_one_that_fits(config.seq_len)
        if isinstance(data, Stream) and not holdout:
            data.account(key, config.max_left_out)  # A loss over what little is left would mislead.
        if isinstance(data, ConversationStream):
            return ValidationLoader(data.validation_rows, lanes=False, keep=True)
        rows = partial(packing.validation_rows, data, config.isolate_documents, self.lanes)
        return ValidationLoader(rows, self.lanes, keep=isinstance(data, TextStream))
