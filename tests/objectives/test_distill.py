"""Which models may teach, and what a distilled run keeps of its teacher."""

import copy
import functools
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.objectives import Distillation
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from fsdp_trainer.training import builder
from tests import runs
from tests.objectives import textbook
from tests.objectives.textbook import LENGTH, LESSONS, assert_follows, curve, save_model
from tests.packed.common import CHECKPOINTS, dequantised


def train(given, out, *overrides, **options):
    return textbook.train(given.home, "distill", out, *overrides, **options)


@pytest.mark.parametrize(("ours", "theirs"), [(256, 272), (272, 256)])
def test_vocabularies_may_be_padded_differently(given, tmp_path, ours, theirs):
    student = save_model(tmp_path / "student", vocab_size=ours)
    teacher = save_model(
        tmp_path / "teacher", 1, "gemma2", vocab_size=theirs, final_logit_softcapping=2.0
    )
    places = f"model.path={tmp_path}/student", f"objective.teacher={tmp_path}/teacher"
    train(given, tmp_path / "run", *places)
    teacher.set_attn_implementation("eager")
    expected = textbook.distill(student, teacher, given.tokens)
    assert_follows(curve(tmp_path / "run", LESSONS), expected)


def test_a_run_on_a_quantised_base_teaches_as_it_was_trained(given, tmp_path):
    qlora = ("adapter.kind=lora", "adapter.rank=4", "adapter.base=nf4", "optim.lr=1")
    plain = ("objective.kind=lm", "objective.teacher=null", f"model.path={given.home}/teacher")
    teacher = train(given, tmp_path / "teacher", *plain, *qlora).out
    train(given, tmp_path / "run", f"objective.teacher={teacher}")
    expected = textbook.distill(given.student, fsdp_trainer.load(teacher)[0], given.tokens)
    assert_follows(curve(tmp_path / "run", LESSONS), expected)


def test_a_quantised_checkpoint_teaches_in_16_bits(given, tmp_path):
    folder, teacher = (
        shutil.copytree(CHECKPOINTS / "mxfp4", tmp_path / "teacher"),
        dequantised("mxfp4"),
    )
    size = teacher.config.vocab_size
    student = save_model(tmp_path / "student", vocab_size=size)
    for file in (tmp_path / "student").glob("tokenizer*"):
        file.unlink()
    np.save(tmp_path / "ids.npy", (ids := given.tokens % size).numpy().astype("uint16"))
    places = f"model.path={tmp_path}/student", f"data.train={tmp_path}/ids.npy"
    train(given, tmp_path / "run", *places, f"objective.teacher={folder}", "precision=bf16")
    expected = textbook.distill(student, teacher, ids)
    np.testing.assert_allclose(curve(tmp_path / "run", LESSONS), expected, rtol=0.03)


def test_a_teacher_with_other_ids_is_refused(given, tmp_path):
    teacher = shutil.copytree(given.home / "teacher", tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match="token 97 is 'b', and the student's 'a'"):
        train(given, tmp_path / "run", f"objective.teacher={teacher}")
    for file in teacher.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="it has no tokenizer"):
        train(given, tmp_path / "run", f"objective.teacher={teacher}")
    with pytest.raises(UserError, match="needs a teacher"):
        train(given, tmp_path / "run", "objective.teacher=null")


def test_a_teacher_may_move_but_not_change_and_validation_needs_none(given, tmp_path):
    teacher, out = shutil.copytree(given.home / "teacher", tmp_path / "teacher"), tmp_path / "run"
    val = runs.write_tokens(tmp_path / "other.npy", 2 * LENGTH + 1)
    settings = f"data.val={val}", "eval.every=100"
    train(given, out, *settings, "train.stop_after=2")
    result = train(given, out, *settings, f"objective.teacher={teacher}", resume=True)
    save_model(teacher, 2, hidden_size=24, num_hidden_layers=3)
    with pytest.raises(UserError, match="objective.teacher: does not hold the weights"):
        train(given, out, *settings, f"objective.teacher={teacher}", "train.steps=5", resume=True)

    shutil.rmtree(teacher)
    ids = torch.from_numpy(np.load(val).astype("int64"))
    logits = fsdp_trainer.load(out)[0](ids[:-1].view(2, LENGTH)).logits.detach()
    assert result.val_loss == pytest.approx(float(F.cross_entropy(logits.flatten(0, 1), ids[1:])))
    assert builder.load(str(out)).evaluate()[0] == pytest.approx(result.val_loss)


@pytest.mark.parametrize("kind", ["qwen3", "mamba"], ids=["packed", "the teacher cannot pack"])
def test_conversations_are_distilled_on_their_answers(given, tmp_path, kind):
    teacher = save_model(tmp_path / "teacher", 1, kind)
    records = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in given.pairs]
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    settings = ("train.steps=1", "train.global_batch=2", f"data.chat_template={template}")
    settings += (f"objective.teacher={tmp_path}/teacher",)
    seen = []

    class Watched(Distillation):
        def examples(self, rows):
            seen.append(rows)
            return super().examples(rows)

    train(given, tmp_path / "run", *settings, dataset=records, objective=Watched())
    total, count = 0.0, 0
    assert (seen[0].positions is None) == (kind == "mamba")
    whole = torch.arange(LENGTH).expand(2, -1)
    rows = seen[0]._replace(positions=whole) if kind == "mamba" else seen[0]
    for inputs, targets, positions in zip(*rows, strict=True):
        cuts = (positions == 0).nonzero().flatten()[1:]
        for ids, wanted in zip(inputs.tensor_split(cuts), targets.tensor_split(cuts), strict=True):
            ours, theirs = (
                model(ids[None]).logits[0, wanted >= 0].detach().log_softmax(1)
                for model in (given.student, teacher)
            )
            total += float(F.kl_div(ours, theirs, reduction="sum", log_target=True))
            count += len(ours)
    assert 0 < count < 2 * LENGTH
    assert runs.records(tmp_path / "run")[0]["loss"] == pytest.approx(total / count, rel=1e-5)


def test_a_peft_folder_teaches_and_its_adapters_may_not_change(given, tmp_path):
    from peft import LoraConfig, get_peft_model

    def save(base, seed, alpha=6):
        torch.manual_seed(seed)
        settings = LoraConfig(r=4, lora_alpha=alpha, target_modules=["q_proj"])
        settings.init_lora_weights = False
        model = get_peft_model(copy.deepcopy(given.teacher), settings)
        model.peft_config["default"].base_model_name_or_path = str(base)
        model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        return model.eval()

    teacher, out = f"objective.teacher={tmp_path}/adapter", tmp_path / "run"
    base = given.home / "teacher"
    expected = textbook.distill(given.student, save(base, 0), given.tokens)
    train(given, out, teacher, "train.stop_after=2")
    for other in ({"seed": 1}, {"seed": 0, "alpha": 7}):
        save(base, **other)
        with pytest.raises(UserError, match="does not hold the weights"):
            train(given, out, teacher, resume=True)
    save(shutil.copytree(base, tmp_path / "moved"), 0)
    train(given, out, teacher, resume=True)
    assert_follows(curve(out, LESSONS), expected)


def test_a_teacher_s_checkpoint_is_read_through_once(given, tmp_path, monkeypatch):
    plain = ("objective.kind=lm", "objective.teacher=null", "train.steps=1")
    teacher = train(given, tmp_path / "teacher", *plain).out
    verify, read = Checkpoint.verify, []
    monkeypatch.setattr(
        Checkpoint, "verify", lambda c, names: verify(c, read.extend(names) or names)
    )
    train(given, tmp_path / "run", f"objective.teacher={teacher}", "train.steps=1")
    assert len([name for name in read if name.startswith("weights")]) == 1


def test_a_teacher_whose_head_cannot_be_fused_obeys_the_remedy(given, tmp_path, monkeypatch):
    teacher = save_model(tmp_path / "teacher", 1, "llama")
    forward = type(teacher).forward

    @functools.wraps(forward)
    def squashed(*arguments, **options):
        output = forward(*arguments, **options)
        output.logits = output.logits.sin()
        return output

    monkeypatch.setattr(type(teacher), "forward", squashed)
    setting = f"objective.teacher={tmp_path}/teacher"
    with pytest.raises(UserError, match="Set model.fused_loss=false"):
        train(given, tmp_path / "fused", setting)
    train(given, tmp_path / "run", setting, "model.fused_loss=false")
    expected = textbook.distill(given.student, teacher, given.tokens)
    assert_follows(curve(tmp_path / "run", LESSONS), expected)
