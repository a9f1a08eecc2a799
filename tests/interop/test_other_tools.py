"""Exports in transformers 4.57, lm-eval and llama.cpp. `make test-interop` installs those."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import fsdp_trainer
from fsdp_trainer.cli.main import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("INTEROP_TOOLS" not in os.environ, reason="run by `make test-interop`"),
]

TOOLS = Path(os.environ.get("INTEROP_TOOLS", "")).resolve()
# llama-perplexity scores the tokens after the middle of its context, so every tool is given those.
LENGTH, FIRST = 256, 129
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
_GPT = {"model.d_model": 64, "model.n_layers": 2, "model.n_heads": 4, "model.n_kv_heads": 2}
_GPT |= {"model.rope_theta": 500, "optim.lr": 0.01, "data.seq_len": LENGTH}
RUNS = {
    "smollm2": {"model.path": SMOLLM2, "optim.lr": 1e-4, "data.seq_len": 64, "train.steps": 2},
    "gpt-bytes": {**_GPT, "data.tokenizer": "bytes", "train.steps": 80},
    "gpt-bpe": {**_GPT, "data.tokenizer": "openai-community/gpt2", "train.steps": 10}
    | {"model.vocab_size": 50304},
}
_FAST = {"model.qk_norm": True, "model.zero_init": True, "optim.name": "muon", "optim.lr": 0.03}
RUNS |= {f"qwen3-{name}": RUNS[f"gpt-{name}"] | _FAST for name in ("bytes", "bpe")}
NO_SPACE = ("--override-kv", "tokenizer.ggml.add_space_prefix=bool:false")
_IN_TRANSFORMERS_4 = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57")
folder, text, length, first = *sys.argv[1:3], *map(int, sys.argv[3:])
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
logits = model(ids[:, :length]).logits[0, first - 1 : -1]
print(torch.nn.functional.cross_entropy(logits, ids[0, first:length]).exp().item())
"""
_TASK = """
task: one_text
dataset_path: json
dataset_kwargs: {{data_files: {{test: {records}}}}}
test_split: test
output_type: loglikelihood
doc_to_text: context
doc_to_target: continuation
target_delimiter: ""
metric_list: [{{metric: acc, aggregation: mean, higher_is_better: true}}]
"""


def _run(*words, path=None):
    paths = filter(None, (path and str(path), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(list(map(str, words)), env=environment, capture_output=True, check=False)
    printed, logged = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    assert done.returncode == 0, logged[-3000:]
    return printed, logged


def _in_eval(run, file, capsys):
    def total(tokens):
        words = [f"data.val={file}", f"data.seq_len={LENGTH}", f"eval.tokens={tokens}", "--json"]
        assert main(["eval", str(run), *words]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])["loss"] * tokens

    return math.exp((total(LENGTH - 1) - total(FIRST - 1)) / (LENGTH - FIRST))


def _in_lm_eval(out, text, home):
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    ids = tokenizer(text).input_ids
    record = {"context": tokenizer.decode(ids[:FIRST])}
    record["continuation"] = tokenizer.decode(ids[FIRST:LENGTH])
    assert record["context"] == record["context"].rstrip()  # lm-eval would move a last space.
    (home / "record.jsonl").write_text(json.dumps(record))
    (home / "task.yaml").write_text(_TASK.format(records=home / "record.jsonl"))
    _run(
        *(sys.executable, "-m", "lm_eval", "--model", "hf", "--device", "cpu"),
        *("--model_args", f"pretrained={out},dtype=float32"),
        *("--tasks", home / "task.yaml", "--output_path", home / "scores", "--log_samples"),
    )
    (scores,) = home.glob("scores/**/samples*.jsonl")
    ((log_likelihood, _),) = json.loads(scores.read_text())["filtered_resps"]
    return math.exp(-float(log_likelihood) / (LENGTH - FIRST))


def _in_llama_cpp(out, file, gguf, flags):
    converter, programs = TOOLS / "converter/convert_hf_to_gguf.py", TOOLS / "llama.cpp/bin"
    _run(sys.executable, converter, out, "--outfile", gguf, "--outtype", "f16")
    model = ("-m", gguf, "-t", 1, "-c", LENGTH, *flags)
    prompt = ("-p", "The value", "-n", 8, "--temp", 0)
    printed, _ = _run(programs / "llama-completion", *model, *prompt)
    assert printed.startswith("The value") and len(printed.rstrip("\n")) > len("The value")
    output = _run(programs / "llama-perplexity", *model, "-b", LENGTH, "-f", file, "--chunks", 1)
    return float(re.search(r"PPL = ([\d.]+)", "".join(output))[1])


@pytest.mark.parametrize("name", RUNS)
def test_four_tools_agree_on_the_perplexity(name, tmp_path, capsys):
    from pydoc_data.topics import topics

    run, out, file = tmp_path / "run", tmp_path / "export", tmp_path / "text.txt"
    recipe = {"out": str(run), "precision": "fp32", "data.train": "pydoc", "eval.every": 0}
    recipe |= {"train.global_batch": 1, "optim.warmup": 0, "optim.name": "adafactor"}
    fsdp_trainer.train(recipe | RUNS[name])
    assert main(["export", str(run), "--out", str(out)]) == 0
    file.write_text(text := " ".join(topics["objects"].split()[2:]))

    ours = _in_eval(run, file, capsys)
    script = (sys.executable, "-c", _IN_TRANSFORMERS_4, out, text, LENGTH, FIRST)
    flags = NO_SPACE if name == "qwen3-bytes" else ()
    theirs = {
        "transformers 4.57": float(_run(*script, path=TOOLS / "transformers4")[0].split()[-1]),
        "lm-eval": _in_lm_eval(out, text, tmp_path),
        "llama.cpp": _in_llama_cpp(out, file, tmp_path / "model.gguf", flags),
    }
    with capsys.disabled():
        print(f"\n{name}: eval {ours:.3f}", *(f"{k} {v:.3f}" for k, v in theirs.items()), sep=", ")
    assert max(ours, *theirs.values()) < 1.01 * min(ours, *theirs.values())
