"""Tiny pretrained folders, and runs and exports made from them through the public interface."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import fsdp_trainer
from fsdp_trainer.cli.main import main

LENGTH = 16
IDS = np.random.default_rng(0).integers(3, 60, 8 * LENGTH + 1).astype(np.uint16)
ROWS = torch.from_numpy(IDS.astype(np.int64)).unfold(0, LENGTH + 1, LENGTH)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": None,
    "initializer_range": 0.2,  # Large, so that a wrong forward pass shows in the loss.
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
    "patch_size": 4,
}
TEMPLATE = "{% for m in messages %}w8 {{ m.content }} w9 {% endfor %}w20"


def words(adds_bos=False):
    """The word `w5` has the id 5. EOS is `w0`, and BOS is `w1`."""
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w2"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="w1", eos_token="w0"
    )


def save(folder, kind="llama", **changes):
    """With `vision_config`, a multimodal model whose text settings are the other changes."""
    torch.manual_seed(0)
    if vision := changes.pop("vision_config", None):
        parts = {"text_config": SIZES | changes, "vision_config": vision}
        config = transformers.AutoConfig.for_model(kind, **parts)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    words().save_pretrained(folder)
    return model.eval()


def save_multimodal(folder):
    return save(folder, "qwen3_5", vision_config=QWEN_VISION, **LINEAR_ATTENTION)


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def in_old_form(folder, theta=100_000):
    """As transformers 4 saved it."""
    config = config_of(folder)
    del config["rope_parameters"]
    config |= {"rope_theta": theta, "rope_scaling": None, "torch_dtype": config.pop("dtype")}
    (folder / "config.json").write_text(json.dumps(config))
    return config


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def reopen(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def loss_of(model, rows=ROWS):
    logits = model(rows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).item()


def train(home, changes=None, out="run", **options):
    """One step from `home/base`. A change to None removes the key."""
    if not (home / "ids.npy").exists():
        np.save(home / "ids.npy", IDS)
        np.save(home / "val.npy", IDS[::-1])
    recipe = {
        "out": str(home / out),
        "precision": "fp32",
        "eval.every": 0,
        "model.kind": "hf",
        "model.path": str(home / "base"),
        "data.train": str(home / "ids.npy"),
        "data.seq_len": LENGTH,
        "data.shuffle": False,
        "train.steps": 1,
        "train.global_batch": 1,
        "optim.lr": 0.01,
        "optim.warmup": 0,
        **(changes or {}),
    }
    return fsdp_trainer.train({k: v for k, v in recipe.items() if v is not None}, **options)


def export(run, *flags, status=0):
    out = run.with_name(f"{run.name}-export-{len(list(run.parent.iterdir()))}")
    assert main(["export", str(run), *flags, "--out", str(out)]) == status
    return out


def evaluate(capsys, model, home, *overrides):
    data = [f"data.val={home / 'ids.npy'}", f"data.seq_len={LENGTH}"]
    assert main(["eval", str(model), *data, *overrides, "--json"]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]
