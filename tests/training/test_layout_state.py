"""A sharded island's state: its size, its way between layouts, into a fleet and out as a model, and its faults."""

import os
import signal
from functools import partial

import psutil
import pytest
import torch
from families import assert_same_weights, save_model
from processes import column, events, free_address, lines, until
from results import assert_matches, wait
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll.training.artifacts import weight_export

ENDLESS = {"steps": 10**6, "compile": "never", "schedule": "constant", "warmup": 0}
STEADY = {"schedule": "constant", "warmup": 0}
# As text, since a new process cannot import this file.
LOSE_THE_OTHERS = """
import os, torch.distributed as dist
from atoll.core import imports
imports.owns_process, first, original = True, os.getpid(), getattr(dist, before)
setattr(dist, before, lambda *a, **k: original(*a, **k) if os.getpid() == first else os.kill(os.getpid(), 9))
"""


def helpers_of(process):
    return psutil.Process(process.process.pid).children()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("options, share", [({}, 1 / 4), ({"zero": 2}, 1 / 4 + 1 / 4), ({"zero": 1}, 1 / 4 + 2 / 4)])
def test_each_stage_of_zero_holds_what_its_formula_says(start, tmp_path, options, share):
    start(model="tiny", steps=1, layout="fsdp=4", **options).wait()
    (loaded,) = events(tmp_path / "run", "loaded")
    assert loaded["state_bytes"] / (16 * loaded["parameters"]) == pytest.approx(share, rel=0.02)


def test_a_checkpoint_moves_between_layouts(start, train, tmp_path):
    train(steps=2, **STEADY)
    for steps, layout in ((4, "tp=2,pp=2"), (6, "fsdp=3")):
        start(steps=steps, layout=layout, **STEADY).wait()
    run, alone = train(**STEADY), train("alone", **STEADY)
    assert [event["step"] for event in events(run, "resumed")] == [2, 4, 6]
    assert_matches(run, alone)
    assert_same_weights(run, alone, 1e-3)


def test_stock_transformers_loads_the_export_over_an_older_one(start, train, command, tmp_path, monkeypatch):
    """Case 21."""
    out = tmp_path / "out"
    older = train("older", model=save_model(tmp_path / "mistral", "mistral"), steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(weight_export, "save_model", partial(weight_export.save_model, max_shard_size="20KB"))
        command("export", older, out=out)
    assert len(list(out.glob("model-*"))) > 1
    start(layout="fsdp=2,tp=2", optimizer="sgd").wait()
    command("export", tmp_path / "run", out=out)
    model, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert (model.config.architectures, any(info.values())) == (["LlamaForCausalLM"], False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert AutoTokenizer.from_pretrained(out).chat_template and not list(out.glob("model-*"))
    alone, ids = AutoModelForCausalLM.from_pretrained(train("alone", optimizer="sgd") / "model"), torch.arange(9)[None]
    torch.testing.assert_close(model(ids).logits, alone(ids).logits, rtol=0, atol=1e-4)


def test_a_file_with_two_matrices_is_untied_as_in_one_process(start, train, tmp_path):
    model = save_model(tmp_path / "start", tie_word_embeddings=False)
    config = model / "config.json"
    config.write_text(config.read_text().replace('"tie_word_embeddings": false', '"tie_word_embeddings": true'))
    start(model=model, layout="pp=2", steps=3).wait()
    assert_matches(tmp_path / "run", train("alone", model=model, steps=3))


@pytest.mark.parametrize(
    "options", [{"sync": "exact"}, {"sync": "streaming", "sync_every": 4, "sync_codec": "fp32", "lora": 2}], ids=str
)
def test_islands_of_different_layouts_train_as_those_of_one_process_do(start, tmp_path, options):
    for name, layouts in (("mixed", ("tp=2", "fsdp=2", None)), ("plain", (None,) * 3)):
        address = free_address()
        first = start(f"{name}0", listen=address, min_islands=3, name="a", layout=layouts[0], share="equal", **options)
        wait([first, *(start(f"{name}{i}", join=address, name="abc"[i], layout=layouts[i]) for i in (1, 2))])
    for index in range(3):
        assert not events(tmp_path / f"mixed{index}", "drift")
        assert column(tmp_path / f"mixed{index}") == pytest.approx(column(tmp_path / "plain0"), rel=1e-4)
        assert_same_weights(tmp_path / f"mixed{index}", tmp_path / "plain0", 1e-3)


def test_a_sharded_island_joins_a_run_under_way_and_outlives_its_first_island(start, train, tmp_path):
    first = start("first", listen=(address := free_address()), sync="exact", **ENDLESS | {"lr": 1e-4})
    until(lambda: lines(tmp_path / "first"))
    second, run = start("second", join=address, layout="pp=2", compile="never"), tmp_path / "second"
    until(lambda: column(run, "islands").count(2) > 2)
    first.signal(signal.SIGKILL)
    until(lambda: column(run, "islands")[-2:] == [1, 1])
    second.signal(signal.SIGTERM)
    second.wait(128 + signal.SIGTERM)
    alone = train("alone", **ENDLESS | {"lr": 1e-4, "steps": len(column(run))})
    assert column(run) == pytest.approx(column(alone), rel=1e-3)


@pytest.mark.timing
@pytest.mark.parametrize("number, words", [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "frozen")])
def test_an_island_that_loses_a_process_names_it_and_resumes(start, tmp_path, number, words):
    run = tmp_path / "run"
    island = start(layout="fsdp=3", checkpoint_every=1, failure_timeout=0.2, **ENDLESS)
    until(lambda: events(run, "checkpoint"))
    helpers = sorted(helpers_of(island), key=psutil.Process.create_time)
    helpers[1].send_signal(number)
    assert f"was {words}" in island.wait(1).errors
    assert all(map(is_gone, helpers))
    start(layout="tp=2", **ENDLESS | {"steps": (steps := len(column(run)) + 2)}).wait()
    assert events(run, "resumed") and column(run, "step") == list(range(1, steps + 1))


@pytest.mark.parametrize("before", ["init_process_group", "all_gather", "new_subgroups_by_enumeration"])
def test_a_process_that_dies_while_groups_form_is_not_waited_for(start, before):
    island = start(prepare=[partial(exec, LOSE_THE_OTHERS, {"before": before})], layout="pp=2")
    assert "Rank 1 was killed by SIGKILL" in island.wait(1, timeout_s=30).errors


def test_the_processes_end_with_the_first(start, tmp_path):
    island = start(layout="pp=2", **ENDLESS)
    until(lambda: lines(tmp_path / "run"))
    (helper,) = helpers_of(island)
    island.signal(signal.SIGKILL)
    until(lambda: is_gone(helper), 10)


def test_ctrl_c_reaches_all_processes_and_saves_the_run(start, tmp_path):
    island = start(prepare=[os.setpgrp], layout="fsdp=2", zero=1, **ENDLESS)
    until(lambda: lines(tmp_path / "run"))
    os.killpg(island.process.pid, signal.SIGINT)
    assert f"step {len(column(island.wait(130).log.parent / 'run'))} saved" in island.errors


def test_a_local_island_that_loses_a_process_is_started_again(start, tmp_path):
    launcher, run = start(islands=2, layout="fsdp=2", sync="exact", **ENDLESS), tmp_path / "run"
    until(lambda: lines(run))
    min(helpers_of(launcher), key=lambda process: process.pid).children()[0].kill()
    until(lambda: events(run, "restart") and events(run, "received") and column(run, "islands")[-3:] == [2] * 3)
    assert "Rank 1 was killed by SIGKILL" in events(run, "restart")[0]["message"]
    launcher.signal(signal.SIGTERM)
    launcher.wait(128 + signal.SIGTERM)
