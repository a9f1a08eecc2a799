"""A small tokenizer that knows every style's special tokens, and short ways to write turns."""

import itertools
import json
import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from fsdp_trainer.data.chat.encoder import ChatEncoder
from fsdp_trainer.data.chat.fields import ConversationFields
from fsdp_trainer.data.chat.records import BadConversation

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
        made.add_tokens(re.findall(r"<[|｜][\w/]+[|｜]>", made.chat_template), special_tokens=True)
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


def encoded(tokenizer, record, template=None, train_on="assistant", length=10_000):
    """The record's examples, or its refusal."""
    try:
        conversation = ConversationFields("text").parse(record)
    except BadConversation as error:
        return error
    return ChatEncoder(tokenizer, template, train_on).encode([conversation], length)[0]


def with_template(source):
    made = tokenizer()
    made.chat_template = source
    return made


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def numbered(count):
    """Conversations of many lengths, each with its number in its first question."""
    records = []
    for n in range(count):
        messages = [user(f"q{n}"), assistant("a" * (n * 7 % 23))]
        records.append({"messages": messages + [user("and"), assistant(f"b{n}")] * (n % 3 == 0)})
    return records


def save_llama(folder, style="gemma"):
    """A tiny model with its tokenizer. Its weights are large, so that a leak shows in the loss."""
    words = tokenizer(style)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=len(words), initializer_range=0.2, eos_token_id=1, **sizes, **heads
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
