"""Scores two local tasks on SmolLM2-135M with `eval` and with `lm_eval`, and times both."""

import argparse
import json
import math
import os
import random
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from fsdp_trainer.bench.tables import save_table

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH, TOLERANCE = 8, 1e-4
METRICS = {"choice": ["acc", "acc_norm", "brier_score"], "text": ["byte_perplexity"]}
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{start}}",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
    },
    "text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}


def documents(count):
    """Returns passages of Python's manual, each with its next words among three others'."""
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    passages = [words for p in paragraphs if 50 < len(words := p.split()) < 90 and p[0].isalpha()]
    rng = random.Random(0)
    for number, words in enumerate(passages[:count]):
        cut = rng.randrange(12, 24)
        sources = rng.sample(passages[count:], 3)
        sources.insert(number % 4, words)
        endings = [" ".join(source[cut : cut + 4]) for source in sources]
        start, text = " ".join(words[:cut]), " ".join(words)
        yield {"start": start, "endings": endings, "label": number % 4, "text": text}


def write_tasks(folder, count):
    data = folder / "documents.jsonl"
    data.write_text("".join(json.dumps(document) + "\n" for document in documents(count)))
    for name, settings in TASKS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "hf")},
            "test_split": "test",
            "metric_list": [{"metric": metric} for metric in METRICS[name]],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | settings))
    return ",".join(str(folder / f"{name}.yaml") for name in TASKS)


def timed_command(clock, program, *words):
    """Runs the program's own command here, and notes the seconds in lm-eval's `evaluate`."""
    if os.environ.get("RANK", "0") == "0":
        from lm_eval import evaluator

        evaluate = evaluator.evaluate

        def timed(**options):
            began = time.perf_counter()
            results = evaluate(**options)
            Path(clock).write_text(str(time.perf_counter() - began))
            return results

        evaluator.evaluate = timed
    sys.argv = [program, *words]
    runpy.run_module(program, run_name="__main__")


def run(folder, ranks, *command):
    """Returns what it printed, and its seconds of scoring and in all."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    clock, began = folder / "seconds", time.perf_counter()
    words = [sys.executable, *launcher, __file__, "timed", str(clock), *command]
    printed = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    return printed, float(clock.read_text()), time.perf_counter() - began


def by_lm_eval(folder, tasks):
    words = ["--model", "hf", "--model_args", f"pretrained={folder / 'export'},dtype=float32"]
    words += ["--device", "cpu", "--batch_size", str(BATCH), "--output_path", str(folder / "out")]
    _, *seconds = run(folder, 1, "lm_eval", *words, "--tasks", tasks)
    results = json.loads(next((folder / "out").rglob("results*.json")).read_text())["results"]
    return [results[name][f"{m},none"] for name in METRICS for m in METRICS[name]], *seconds


def by_eval(folder, tasks, ranks):
    words = [str(folder / "export"), f"eval.tasks={tasks}", "precision=fp32", "device=cpu"]
    printed, *seconds = run(folder, ranks, "fsdp_trainer", "eval", *words, "--json")
    results = json.loads(printed.splitlines()[-1])
    return [results[f"task/{name}/{m}"] for name in METRICS for m in METRICS[name]], *seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=14, help="each is about 210 tokens")
    parser.add_argument("--out", default=Path(__file__).parent / "results/tasks.json")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tasks = write_tasks(folder, args.documents)
        export = [sys.executable, "-m", "fsdp_trainer", "export", MODEL, "--out", folder / "export"]
        subprocess.run(export, check=True)
        found = {
            "lm_eval": by_lm_eval(folder, tasks),
            "eval, 1 rank": by_eval(folder, tasks, 1),
            "eval, 2 ranks": by_eval(folder, tasks, 2),
        }
    rows = [
        [name, *(f"{score:.5f}" for score in scores), f"{scoring:.1f}", f"{whole:.1f}"]
        for name, (scores, scoring, whole) in found.items()
    ]
    save_table(
        args.out,
        title="Tasks on SmolLM2-135M",
        method=(
            f"A multiple-choice and a perplexity task on {args.documents} passages of Python's "
            f"reference manual, on the export in fp32, each command once. lm_eval has batches of "
            f"{BATCH}. Scoring is the time in lm-eval's evaluate(); the command also has imports, "
            "loading, and for lm_eval its index of tasks."
        ),
        columns=["Command", *sum(METRICS.values(), []), "Scoring (s)", "Whole command (s)"],
        rows=rows,
    )
    print(*rows, sep="\n")
    for name, (scores, *_) in found.items():
        pairs = zip(scores, found["lm_eval"][0], strict=True)
        if not all(math.isclose(ours, theirs, abs_tol=TOLERANCE) for ours, theirs in pairs):
            sys.exit(f"{name}: a score differs from lm_eval's by over {TOLERANCE}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["timed"]:
        timed_command(*sys.argv[2:])
    else:
        main()
