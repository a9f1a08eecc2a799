"""A small tokenizer that knows every style's special tokens, and short ways to write turns."""

import itertools
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(__file__).with_name("templates")
SPECIAL = """<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>
    <|eom_id|> <|python_tag|> <start_of_turn> <end_of_turn> [INST] [/INST] [TOOL_CALLS]"""
MERGES = [("Ċ", "Ċ"), ("Ġ", "H"), ("ĠH", "i"), (":", ")")]


def tokenizer(style=None):
    """Byte-level BPE that adds BOS to a text, as Llama's, Gemma's and Mistral's do."""
    words = [*SPECIAL.split(), *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(SPECIAL.split())
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    made = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    if style:
        made.chat_template = (TEMPLATES / f"{style}.jinja").read_text()
    return made


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def tool(content):
    return {"role": "tool", "content": content}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def marked(tokenizer, example):
    """The conversation's text, with «» around what is trained on."""
    pairs = zip(example.ids.tolist(), example.trained.tolist(), strict=True)
    text = ""
    for trained, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
        words = tokenizer.decode([pair[0] for pair in run], clean_up_tokenization_spaces=False)
        text += f"«{words}»" if trained else words
    return text


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)
