"""Distillation against its formula in plain PyTorch, on every executor and across islands."""

import json
import shutil
from functools import cache

import pytest
import torch
from families import final_weights, save_model, tiny_model
from processes import column, events, free_address, lines
from quantized import quantized_twins
from tiers import force, forced
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll.data.prepare import ReadOptions, prepare
from atoll.models import loss_model
from atoll.training.teacher import head, scoring

# A step takes all nine rows, so their order does not matter. With SGD, the weights' change is the gradient.
STEPS = {"steps": 2, "batch": 9, "optimizer": "sgd", "lr": 0.5, "clip": 0, "warmup": 0, "schedule": "constant"}
MIXED = {"distill_temperature": 2, "distill_weight": 0.7}
TOP_K = MIXED | {"teacher_top_k": 5}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It is wider than the student, has a soft cap, and pads its vocabulary further."""
    return save_model(tmp_path_factory.mktemp("teacher"), "gemma2", hidden_size=64, vocab_size=288)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def logits_and_targets(model, data):
    corpus = prepare(str(data), AutoTokenizer.from_pretrained(model.name_or_path), ReadOptions(seq_len=256))
    samples = [tuple(map(torch.from_numpy, corpus[index])) for index in range(len(corpus))]
    logits = [model(ids[None], use_cache=False).logits[0, :-1][mask[1:]] for ids, mask in samples]
    return torch.cat(logits).double(), torch.cat([ids[1:][mask[1:]] for ids, mask in samples])


def formula(student, teacher, data, distill_temperature=1, distill_weight=1, teacher_top_k=None):
    """The loss, the divergence and the cross-entropy."""
    logits, targets = logits_and_targets(student, data)
    teacher_logits = logits_and_targets(teacher, data)[0].detach()[:, : logits.shape[1]]
    q = (teacher_logits / distill_temperature).softmax(1)
    q = F.pad(q, (0, logits.shape[1] - q.shape[1]))
    p = (logits / distill_temperature).softmax(1)
    if teacher_top_k:
        top = q.topk(teacher_top_k).indices
        p, q = (torch.cat([each.gather(1, top), 1 - each.gather(1, top).sum(1, keepdim=True)], 1) for each in (p, q))
    divergence = F.kl_div(p.log(), q, reduction="batchmean")
    cross_entropy = F.cross_entropy(logits, targets)
    loss = distill_weight * distill_temperature**2 * divergence + (1 - distill_weight) * cross_entropy
    return loss, divergence, cross_entropy


@cache
def plain_training(student_folder, teacher_folder, data, **settings):
    """Each step's `formula`, the starting weights and the last ones."""
    student = stock(student_folder)
    optimizer = torch.optim.SGD(student.parameters(), STEPS["lr"])
    figures = []
    for _ in range(STEPS["steps"]):
        loss, *metrics = formula(student, stock(teacher_folder), data, **settings)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        figures.append([value.item() for value in (loss, *metrics)])
    return list(zip(*figures, strict=True)), stock(student_folder).state_dict(), student.state_dict()


def assert_follows_formula(run, student, teacher, data, settings, num_islands=1):
    (losses, divergences, cross_entropies), first, last = plain_training(student, teacher, data, **settings)
    assert column(run) == pytest.approx(losses, rel=1e-4)
    if num_islands == 1:  # They are means over the island's own tokens.
        assert column(run, "kl") == pytest.approx(divergences, rel=1e-4)
        assert column(run, "cross_entropy") == pytest.approx(cross_entropies, rel=1e-4)
    found = final_weights(run)
    error = torch.cat([(found[name] - last[name]).flatten() for name in found])
    change = torch.cat([(last[name] - first[name]).flatten() for name in found])
    assert error.norm() < 1e-4 * change.norm()


@pytest.mark.parametrize("settings", [{}, MIXED, TOP_K], ids=str)
@pytest.mark.parametrize("memory", [None, "100GB"])
def test_one_process_follows_the_formula(settings, memory, train, model, teacher, chats, monkeypatch):
    force(monkeypatch.setattr, round_tokens=300)
    monkeypatch.setattr(head, "_TILE_ROWS", 70)
    monkeypatch.setattr(scoring, "_PART_TOKENS", 300)
    run = train(**STEPS, **settings, teacher=teacher, memory=memory, micro_tokens=256)
    assert bool(events(run, "loaded")[0]["tiers"]) == bool(memory)
    assert_follows_formula(run, model, teacher, chats, settings)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"layout": "tp=2"}, MIXED),
        ({"layout": "tp=2", "overlap": "halves"}, TOP_K),
        ({"layout": "pp=2"}, TOP_K),
        ({"layout": "pp=2", "spread_vocabulary": True}, MIXED),
        ({"layout": "cp=2", "split_rows": "all"}, MIXED),
    ],
    ids=str,
)
def test_layouts_follow_the_formula(options, settings, start, model, teacher, chats, tmp_path):
    start(**STEPS, **settings, **options, teacher=teacher).wait()
    assert_follows_formula(tmp_path / "run", model, teacher, chats, settings)


def test_a_joiner_needs_no_teacher(start, model, teacher, chats, tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_TOKEN", "a secret that both machines know")
    own_teacher = shutil.copytree(teacher, tmp_path / "teacher")
    address = free_address()
    first = start("first", **STEPS, **MIXED, teacher=own_teacher, listen=address, min_islands=2)
    first.wait_for("Waiting for 2 islands")
    shutil.rmtree(own_teacher)
    start("joiner", [forced()], {"ATOLL_CACHE": str(tmp_path / "other")}, join=address, memory="100GB").wait()
    first.wait()
    assert column(tmp_path / "first", "islands") == [2, 2]
    for name in ("first", "joiner"):
        assert_follows_formula(tmp_path / name, model, teacher, chats, MIXED, num_islands=2)


def test_a_federated_site_runs_its_own_copy_of_the_teacher(start, model, teacher, chats, tmp_path):
    own = tmp_path / "own.jsonl"
    own.write_text(chats.read_text().replace("Say", "Write"))
    address = free_address()
    first = start("first", teacher=teacher, sync="fedavg", sync_every=1, steps=2, listen=address, min_islands=2)
    assert "Add --teacher" in start("lacking", join=address, data=own).wait(2).errors
    assert "the run's is" in start("wrong", join=address, data=own, teacher=model).wait(2).errors
    start("site", join=address, data=own, teacher=shutil.copytree(teacher, tmp_path / "copy")).wait()
    first.wait()
    assert events(tmp_path / "site", "teacher")[0]["scored"] == 9
    assert not (tmp_path / "site/data").exists()


@pytest.mark.parametrize("memory", [None, "100GB"])
def test_the_students_padding_and_a_teachers_bias_count(memory, train, chats, tmp_path, monkeypatch):
    """Offloaded, the student's last tile has none of the teacher's tokens."""
    force(monkeypatch.setattr)
    student = save_model(tmp_path / "student", "gemma2", vocab_size=320)
    biased = save_model(tmp_path / "biased", "phi")
    assert_follows_formula(train(**STEPS, model=student, teacher=biased, memory=memory), student, biased, chats, {})


def test_a_student_that_computes_its_own_logits(train, model, teacher, chats, monkeypatch):
    train("fills_the_cache", **STEPS | {"steps": 1}, teacher=teacher)
    monkeypatch.setattr(loss_model.LossModel, "_try_head", lambda *_: None)
    assert_follows_formula(train(**STEPS, **MIXED, teacher=teacher), model, teacher, chats, MIXED)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, TOP_K], ids=str)
def test_eval_follows_the_formula_with_a_quantized_teacher(settings, command, model, teacher, chats, tmp_path):
    packed, expanded = quantized_twins(teacher, tmp_path)
    options = {"model": model, "data": chats, "dtype": "float32", "kernels": "torch", "json": True, **settings}
    expected = [value.item() for value in formula(stock(model), stock(expanded), chats, **settings)]
    for memory in ("100GB", None):
        result = json.loads(command("eval", **options, teacher=packed, memory=memory))
        assert [result["loss"], result["kl"], result["cross_entropy"]] == pytest.approx(expected, rel=1e-4)
    assert json.loads(command("eval", **options, teacher=model))["kl"] == pytest.approx(0, abs=1e-6)


def test_the_teacher_scores_each_sample_once_and_the_run_resumes(train, command, recipe, model, teacher, tmp_path):
    options = {"teacher": teacher, "lora": 4, "batch": 2, "holdout": 2, "warmup": 0, "schedule": "constant"}
    train(**options, steps=1)
    resumed = train(**options, steps=6)
    straight = train("straight", **options, steps=6, objective="distill")
    assert [event["scored"] for run in (resumed, straight) for event in events(run, "teacher")] == [4, 5, 0]
    assert column(resumed) == column(straight)
    before, *_, after = lines(straight, "eval_loss")
    assert after["eval_loss"] < before["eval_loss"]
    for change in ({"teacher": model}, {"distill_temperature": 2}):
        errors = command("train", code=2, **recipe | options | change, out=resumed)
        assert f"holds a different run: now --{next(iter(change)).replace('_', '-')} is" in errors


def test_the_plan_counts_the_teachers_head_and_its_outputs(command, model, teacher, chats):
    plain, top_k, exact = (
        json.loads(command("data", model=model, data=chats, dtype="float32", json=True, **options))
        for options in ({}, {"teacher": teacher, "teacher_top_k": 4}, {"teacher": teacher})
    )
    head_bytes = 258 * 65 * 4
    assert exact["memory_bytes"] - top_k["memory_bytes"] > head_bytes
    assert exact["disk_bytes"] - plain["disk_bytes"] == head_bytes + 64 * 4 * plain["scored_tokens"]
    assert "leave out the teacher" in command("plan", model=model, data=chats, teacher=teacher, hardware="h100")


@pytest.mark.slow
def test_mistakes_are_named(command, recipe, teacher, chats, tmp_path):
    def refusal(**options):
        return command("train", code=2, **recipe | options, out=tmp_path / "run")

    other = shutil.copytree(teacher, tmp_path / "other")
    saved = json.loads((other / "tokenizer.json").read_text())
    saved["model"]["vocab"] = {text: token ^ 1 for text, token in saved["model"]["vocab"].items()}
    (other / "tokenizer.json").write_text(json.dumps(saved))
    assert "has another tokenizer than the student" in refusal(teacher=other)
    assert "The data has the token 'Say'" in refusal(teacher=teacher, add_tokens="Say")
    tiny_model(max_position_embeddings=64).save_pretrained(short := shutil.copytree(teacher, tmp_path / "short"))
    assert "Add --seq-len 64" in refusal(teacher=short)
    assert f"--teacher {chats} is not a folder" in refusal(teacher=chats)
    assert "Add --teacher" in refusal(objective="distill")
    assert "Add --teacher" in refusal(distill_temperature=2)
    assert "--objective distill" in refusal(teacher=teacher, objective="sft")
