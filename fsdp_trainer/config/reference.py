"""Makes the key reference from the schema's own types, defaults and docstrings."""

import json

from fsdp_trainer.config.files import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from fsdp_trainer.config.keys import Key, keys_of
from fsdp_trainer.config.schema import DEFAULT_KIND
from fsdp_trainer.config.validate import unknown_key
from fsdp_trainer.errors import UserError
from fsdp_trainer.registry import MODELS

_INTRODUCTION = f"""\
# Keys

<!-- Generated from fsdp_trainer/config/ by `make docs`. Change the docstrings there. -->

A recipe is a YAML file of these keys, nested or dotted, and `key=value` on the command line
overrides it. `fsdp-trainer keys [KEY]` prints the same reference. A run's `config.yaml` holds
every key, and is a recipe too.

```yaml
model: {{kind: gpt, d_model: 512, n_layers: 8, n_heads: 8}}
data: {{train: corpus.txt, tokenizer: bytes}}
train.tokens: 50M
optim:
  lr: 1e-3
```

## Writing values

| Kind | Forms |
|---|---|
| Whole number | `10000`, `10_000`, `1e10`, and with `K`, `M`, `B` or `T` (powers of ten): `2.5B` |
| Number | `0.001`, `1e-3` |
| Switch | `true`, `false`, `yes`, `no`, `on`, `off` |
| Unset | `null`, or nothing after the `=` |
| List | `[0.9, 0.95]`; on the command line also `optim.betas=0.9,0.95` |
| Part of a mapping | `model.config.num_hidden_layers=2` |

Paths are relative to the working directory. A file may be UTF-8 or UTF-16, with any line ends.
It may be {MAX_BYTES >> 20} MiB long, {MAX_DEPTH} levels deep and hold {MAX_VALUES:,} values, \
with YAML's aliases expanded.
The same goes for DeepSpeed JSON. An unknown or repeated key is refused, and so is a value that
holds a credential: use `HF_TOKEN` and `WANDB_API_KEY`, which are never saved.

## Overrides that drop keys of the recipe

| Setting | Drops |
|---|---|
| `model.kind` to another kind | the other `model.*` keys |
| `train.steps`, `train.tokens` or `train.epochs` | the other two |
| `data.train` | `data.val`; for other data also `data.subset`, `data.split`, `data.val_split` |
| another `data.tokenizer` | a packaged recipe's `model.vocab_size`, except for `ternary` |
| `model.path` or `model.init_from` with a tokenizer | a packaged recipe's `data.tokenizer` |
| another `backend.name` | the `backend.*` keys that belonged to the old one |
| `--fsdp` or `--deepspeed` | all `backend.*` keys |"""


def groups(wanted: str | None = None) -> dict[str, list[Key]]:
    """Returns all keys, or one section or key, under headings. Each kind of model has its
    own heading, because their defaults differ."""
    found: dict[str, list[Key]] = {}
    for name in keys_of(DEFAULT_KIND):
        section = name.rpartition(".")[0]
        if section == "model":
            for kind in MODELS:
                own = [key for key in keys_of(kind).values() if key.name.startswith("model.")]
                found[f"model.kind={kind}"] = sorted(own, key=lambda key: key.name != "model.kind")
        else:
            found.setdefault(section or "general", []).append(keys_of(DEFAULT_KIND)[name])
    if not wanted:
        return found
    chosen = {
        title: [key for key in keys if f"{key.name}.".startswith(f"{wanted}.") or wanted == title]
        for title, keys in found.items()
    }
    if not any(chosen.values()):
        raise UserError(unknown_key(wanted, kind=None))
    return {title: keys for title, keys in chosen.items() if keys}


def default_of(key: Key) -> str:
    return key.default if isinstance(key.default, str) else json.dumps(key.default)


def markdown(found: dict[str, list[Key]]) -> str:
    lines = [_INTRODUCTION]
    for title, keys in found.items():
        lines += [
            "",
            f"## {title}",
            "",
            "| Key | Default | Values | Meaning |",
            "|---|---|---|---|",
        ]
        for key in keys:
            values = [
                value if " " in value or value == "text" else f"`{value}`" for value in key.values
            ]
            cells = [f"`{key.name}`", f"`{default_of(key)}`", ", ".join(values), key.meaning]
            lines.append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
    return "\n".join(lines)
