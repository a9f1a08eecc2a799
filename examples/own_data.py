"""Train on a list of texts, stop early from a callback, and generate with the result.

Run it with `python examples/own_data.py`, or on several ranks with torchrun.
"""

import os

import fsdp_trainer

texts = [f"{a} plus {b} is {a + b}." for a in range(30) for b in range(30)]


def stop_when_good(record):
    if record.kind == "eval":
        print(f"step {record.step}: validation loss {record.values['val_loss']:.3f}")
        return "stop" if record.values["val_loss"] < 1.0 else None
    return None


overrides = {"data.seq_len": 32, "model.d_model": 64, "eval.every": 20, "eval.prompt": None}
overrides["data.repeat"] = True  # The schedule is longer than one pass over these texts.
result = fsdp_trainer.train("demo", overrides, dataset=texts, callbacks=[stop_when_good])

if os.environ.get("RANK", "0") == "0":
    model, tokenizer = fsdp_trainer.load(result.out)
    ids = model.generate(**tokenizer("12 plus 7", return_tensors="pt"), max_new_tokens=8)
    print(tokenizer.decode(ids[0], skip_special_tokens=True))
