"""Tokens as the model knows them: BOS, added tokens, and chat templates in `sample`."""

import json
from itertools import product

import pytest
import torch
import transformers

from fsdp_trainer.cli.main import main
from fsdp_trainer.data.tokenizer import ByteTokenizer
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.common.vocabulary import grown
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.tensors import InMemory
from tests.export.helpers import (
    LINEAR_ATTENTION,
    SIZES,
    TEMPLATE,
    config_of,
    export,
    loss_of,
    reopen,
    save,
    tensors_of,
    train,
    words,
)


def _text(home, texts):
    (home / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    return {"data.train": str(home / "text.jsonl")}


@pytest.mark.parametrize("version", [1, 2])
def test_documents_begin_with_bos_in_training_and_in_eval_of_the_export(tmp_path, capsys, version):
    model, texts = save(tmp_path / "base"), ["w3 w4 w5 w6 w7 w8 w9", "w7 w8 w4"] * 5
    words(adds_bos=True).save_pretrained(tmp_path / "base")
    data, tokenizer = _text(tmp_path, texts), words(adds_bos=version > 1)
    result = train(tmp_path, {**data, "optim.lr": 0.0, "version": version})
    stream = [one for text in texts for one in (*tokenizer(text).input_ids, 0)]
    assert result.loss == pytest.approx(loss_of(model, torch.tensor([stream[:17]])), 1e-5)
    first_row = [f"data.val={data['data.train']}", "eval.tokens=16", "--json"]
    assert main(["eval", str(export(result.out)), *first_row]) == 0
    loss = json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]
    assert loss == pytest.approx(result.loss, 1e-5)


@pytest.mark.parametrize(
    ("kind", "tied", "changes"),
    [
        ("llama", True, {}),
        ("llama", False, {"adapter.kind": "lora"}),
        ("phi", False, {}),  # Its head has a bias.
    ],
)
def test_the_embedding_grows_for_added_tokens(tmp_path, kind, tied, changes):
    base, tokenizer = tmp_path / "base", words()
    model = save(base, kind, tie_word_embeddings=tied)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(base)
    recipe = _text(tmp_path, ["w5 <new> w6 w7"] * 20) | changes
    with pytest.raises(UserError, match="model.vocab_size"):
        train(tmp_path, recipe)

    recipe["model.vocab_size"] = 65
    start = export(train(tmp_path, {**recipe, "optim.lr": 0.0}, "still").out)
    assert config_of(start) == config_of(base) | {"vocab_size": 65}
    ids = torch.tensor([[5, 6, 7]])
    before, after = model(ids).logits, reopen(start)(ids).logits
    torch.testing.assert_close(after, torch.cat((before, before.mean(-1, keepdim=True)), -1))
    trained, started = tensors_of(export(train(tmp_path, recipe, "trained").out)), tensors_of(start)
    grown_ones = [name for name, value in started.items() if len(value) == 65]
    assert len(grown_ones) == (1 if tied else 3 if kind == "phi" else 2)
    assert not any(torch.equal(trained[name][64], started[name][64]) for name in grown_ones)


@pytest.mark.parametrize("kind", ["gpt", "hf"])
def test_the_embedding_of_an_earlier_run_grows(tmp_path, kind):
    save(tmp_path / "base")
    sizes = {"model.d_model": 16, "model.n_layers": 1, "model.n_heads": 2, "model.vocab_size": 64}
    model = {"model.kind": kind, **({"model.path": None, **sizes} if kind == "gpt" else {})}
    first = train(tmp_path, model, "first").out
    model |= {"model.path": None, "model.init_from": str(first), "model.vocab_size": 66}
    second = train(tmp_path, {**model, "optim.lr": 0.0}).out
    old, new = (tensors_of(export(run))["model.embed_tokens.weight"] for run in (first, second))
    torch.testing.assert_close(new, torch.cat((old, old.mean(0).expand(2, -1))))


def test_any_range_of_a_grown_weight_can_be_read():
    old = torch.randn(3, 4)
    source = grown(InMemory({"table": old}), {"table": (5, 4)}, 5)
    wanted = torch.cat((old, old.mean(0).expand(2, -1))).flatten()
    for start in range(20):
        for stop in range(start, 21):
            torch.testing.assert_close(source.read("table", start, stop), wanted[start:stop])


def test_the_saved_bytes_tokenizer_gives_the_bytes_of_any_text(tmp_path):
    ByteTokenizer().save(tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    parts = ("", " ", "\u2581", "<0xE2>", ">", "\0", "\n", "é")
    texts = ["".join(chosen) for chosen in product(parts, repeat=4)]
    ids = saved(texts).input_ids
    assert ids == [list(text.encode()) for text in texts]
    assert saved.batch_decode(ids) == texts
    # Chat masks rest on each token's place in the text.
    places = [[(i, i + 1) for i, char in enumerate(text) for _ in char.encode()] for text in texts]
    assert saved(texts, return_offsets_mapping=True).offset_mapping == places


def test_a_model_from_scratch_stops_at_its_tokenizers_eos(tmp_path):
    sizes = {key: value for key, value in SIZES.items() if key != "eos_token_id"}
    config = sizes | {"model_type": "llama", "vocab_size": 256}  # Its class has the default 2.
    run = train(tmp_path, {"model.path": None, "model.config": config, "data.tokenizer": "bytes"})
    assert reopen(export(run.out)).generation_config.eos_token_id == 0


def _talkative(folder, kind="llama", **changes):
    """It never chooses EOS."""
    model = save(folder, kind, **changes)
    model.get_output_embeddings().weight.data[0] = 0
    model.save_pretrained(folder)
    return model


def _sample(capsys, model, *flags):
    greedy = ["--prompt", "w5 w6", "--temperature", "0", "--tokens", "6"]
    assert main(["sample", str(model), *flags, *greedy]) == 0
    return [
        int(word) for word in capsys.readouterr().out.split("w5 w6", 1)[1].replace("w", "").split()
    ]


def _greedy(model, ids, count=6, window=99):
    for _ in range(count):
        ids = [
            *ids,
            int(model(torch.tensor([ids[-window:]]), use_cache=False).logits[0, -1].argmax()),
        ]
    return ids[-count:]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 3}),
        ("mamba", {}),
        ("qwen3_5_text", LINEAR_ATTENTION),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32}),  # It returns no cache.
    ],
)
def test_sample_feeds_one_token_at_a_time_to_a_cache(tmp_path, capsys, monkeypatch, kind, changes):
    def forward(self, batch, carry=None):
        lengths.append(batch.inputs.shape[1])
        return original(self, batch, carry)

    model, lengths, original = _talkative(tmp_path, kind, **changes), [], HFModel.forward
    monkeypatch.setattr(HFModel, "forward", forward)
    assert _sample(capsys, tmp_path, "data.seq_len=4") == _greedy(model, [5, 6], window=4)
    assert lengths == [2, 1, 1, 4, 4, 4]


@pytest.mark.parametrize("changes", [{"recompute": "full"}, {"adapter.kind": "dora"}])
def test_samples_during_training_are_those_of_the_sample_command(tmp_path, capsys, changes):
    _talkative(tmp_path / "base", "mixtral", output_router_logits=True)
    showing = {"eval.every": 1, "eval.prompt": "w5 w6", "eval.sample_tokens": 6}
    run = train(tmp_path, {**showing, **changes, "data.val": str(tmp_path / "val.npy")}).out
    shown = "".join(capsys.readouterr())
    assert main(["sample", str(run), "--prompt", "w5 w6", "--tokens", "6"]) == 0
    text = capsys.readouterr().out.strip().removeprefix("w5 w6")
    assert len(text.split()) == 6 and text in shown


def test_sample_uses_the_template_bos_and_stop_tokens(tmp_path, capsys):
    model, tokenizer = _talkative(tmp_path), words(adds_bos=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    answer = _greedy(model, [8, 5, 6, 9, 20])
    assert _sample(capsys, tmp_path) == answer
    assert _sample(capsys, tmp_path, "--raw") == _greedy(model, [1, 5, 6])
    transformers.GenerationConfig(eos_token_id=[0, answer[3]]).save_pretrained(tmp_path)
    assert _sample(capsys, tmp_path) == answer[: answer.index(answer[3])]


def test_a_closing_token_that_is_not_the_last_is_no_stop_token(tmp_path):
    save(tmp_path / "base")
    (other := words()).add_tokens(["w10", "w11", "w12"], special_tokens=True)
    other.chat_template = "{% for m in messages %}w10 {{ m.content }} w11 w12 {% endfor %}"
    other.init_kwargs["end_of_turn_ids"] = [11]  # As runs of version 2 noted it.
    other.save_pretrained(tmp_path / "other")
    out = export(train(tmp_path, {"data.tokenizer": str(tmp_path / "other")}).out)
    assert reopen(out).generation_config.eos_token_id == [0, 12]
