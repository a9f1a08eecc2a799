"""Tiny transformers models, and the comparison that most of these tests make."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdp_trainer.contracts import IGNORE, Batch
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.tensors import named_parameters
from tests.weights import materialise

VOCAB = 67
_SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "pad_token_id": None,
    # Large enough for logits to reach a soft cap.
    "initializer_range": 0.2,
}
_LLAMA = {**_SMALL, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_ROUTED = {**_LLAMA, "num_experts_per_tok": 2}
TINY = {
    "llama": {**_LLAMA, "tie_word_embeddings": False},
    "qwen3": {**_LLAMA, "head_dim": 16, "tie_word_embeddings": True},
    "gpt2": {**_SMALL, "n_head": 4, "n_positions": 32},
    "gpt_neox": {**_SMALL, "intermediate_size": 48, "num_attention_heads": 4},
    "phi": _LLAMA,
    "apertus": _LLAMA,
    "gemma2": {**_LLAMA, "head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 4},
    "granite": {**_LLAMA, "logits_scaling": 3.0},
    "cohere": {**_LLAMA, "logit_scale": 0.3},
    "mixtral": {**_ROUTED, "num_local_experts": 12},
    "qwen3_moe": {**_ROUTED, "num_experts": 4, "moe_intermediate_size": 16},
    "bloom": {**_SMALL, "n_head": 4},
    "mamba": {**_SMALL, "state_size": 4},
}


def tiny_config(kind, **changes):
    return {"model_type": kind, **TINY[kind], **changes}


def reference(kind, **changes):
    """transformers' own model, with no weight left at a value that could hide a mistake."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**tiny_config(kind, **changes)))
    with torch.no_grad():
        for value in model.float().parameters():
            value.add_(torch.randn_like(value), alpha=0.05)
    return model.eval()


def filled(model, seed=0):
    materialise(model, model.initial_weights(seed))
    return model.eval()


def load(folder, **settings):
    return filled(HFModel(HFConfig(path=str(folder), **settings)))


def make_batch(rows=3, length=10):
    tokens = torch.randint(VOCAB, (rows, length + 1), generator=torch.Generator().manual_seed(1))
    targets = tokens[:, 1:].clone()
    targets[0, 2:5] = IGNORE
    return Batch(tokens[:, :-1], targets)


def plain_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def distance(ours, theirs):
    return ((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-2)).item()


def assert_same_gradients(ours, our_loss, theirs, their_loss, tolerance=1e-4):
    torch.testing.assert_close(our_loss, their_loss, rtol=tolerance / 10, atol=0)
    our_loss.backward()
    their_loss.backward()
    got, wanted = (
        {name: p.grad for name, p in named_parameters(model).items() if p.requires_grad}
        for model in (ours, theirs)
    )
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert distance(got[name], wanted[name]) < tolerance, name


def save_export(export, folder):
    import json

    from safetensors.torch import save_file

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(export.config, allow_nan=False))
    save_file(dict(export.tensors), folder / "model.safetensors")
    return folder


def open_export(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def with_peft(model, config, weights):
    """peft's own adapters on every linear layer. Only the random factor is taken from `weights`."""
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        use_dora=config.kind == "dora",
        target_modules="all-linear",
    )
    adapted = get_peft_model(model, lora)
    for name, value in named_parameters(model).items():
        if ".lora_A." in name:
            value.data.copy_(weights[name])
    return adapted


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *(t.numel() for t in tensors if not t.is_meta)])
        return result
