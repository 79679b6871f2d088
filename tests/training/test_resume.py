"""Stopping, crashing and starting again."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from families import assert_same_weights, save_model
from faults import disk_full_at, hold_at, killed_saving, signal_at, slow_copies
from processes import column, events, free_address, lines
from results import assert_matches, wait

import atoll
from atoll.core.errors import UserError
from atoll.models.loading.presets import byte_tokenizer


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def assert_same_run(run, clean):
    assert [{**line, "time": 0} for line in lines(run)] == [{**line, "time": 0} for line in lines(clean)]
    assert_same_weights(run, clean)


@pytest.mark.parametrize(("number", "options"), [(signal.SIGINT, {}), (signal.SIGTERM, {"lora": 2})])
def test_a_signal_in_the_third_epoch_saves_and_resumes_to_equal_bits(number, options, start, train, tmp_path):
    stopped = start(prepare=[signal_at(6, number)], **options).wait(128 + number)
    assert "Run the same command to resume" in stopped.errors
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6]
    assert_same_run(train(**options), train("clean", **options))
    assert events(tmp_path / "run", "resumed")[0]["step"] == 6


def test_a_second_signal_exits_at_once_and_each_step_is_logged_once(start, train, tmp_path):
    options = {"checkpoint_every": 3, "holdout": 1, "eval_every": 1, "keep_checkpoints": 9}
    saved = hold_at(6, tmp_path / "run/checkpoints/step-00000003")
    start(prepare=[signal_at(6, signal.SIGINT, signal.SIGINT), saved], **options).wait(130)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    run = train(**options)
    assert events(run, "resumed")[0]["step"] in (3, 4, 5)  # A step that evaluates best is saved too.
    assert [line["step"] for line in lines(run, "eval_loss")] == list(range(9))
    assert_same_run(run, train("clean", **options))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(train):
    run = train(checkpoint_every=3)
    os.truncate(run / "checkpoints/step-00000008/optimizer.safetensors", 100)
    train(checkpoint_every=3)
    assert "step-00000008 is damaged" in events(run, "warning")[0]["message"]
    assert events(run, "resumed")[0]["step"] == 6
    assert_same_run(run, train("clean"))


def test_a_kill_during_a_save_needs_no_cleaning(start, train, tmp_path):
    saved = hold_at(6, tmp_path / "run/checkpoints/step-00000003")
    start(prepare=[killed_saving(6), saved], checkpoint_every=3).wait(-signal.SIGKILL)
    assert list(tmp_path.glob("run/checkpoints/.partial-*/*/weights.safetensors"))
    run = train(checkpoint_every=3)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-00000006", "step-00000008"]
    assert_same_run(run, train("clean"))


def test_a_full_disk_names_the_path_and_keeps_the_last_checkpoint(start, train, tmp_path):
    saved = hold_at(6, tmp_path / "run/checkpoints/step-00000003")
    failed = start(prepare=[disk_full_at(6), saved], checkpoint_every=3).wait(1)
    assert str(tmp_path / "run/checkpoints/step-00000006") in failed.errors
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000003"]
    assert_same_run(train(), train("clean"))


def test_a_finished_run_is_not_trained_again_but_can_be_lengthened(train):
    run = train(schedule="constant", warmup=0, steps=5)
    before = lines(run)
    assert lines(train(schedule="constant", warmup=0, steps=5)) == before
    assert_same_run(train(schedule="constant", warmup=0), train("clean", schedule="constant", warmup=0))
    with pytest.raises(atoll.UserError, match="already at step 8"):
        train(schedule="constant", warmup=0, steps=5)


def test_the_saved_config_resumes_the_run(start, command, train, tmp_path):
    start(prepare=[signal_at(3, signal.SIGTERM)]).wait(143)
    assert json.loads(command("train", tmp_path / "run/config.toml", json=True))["steps"] == 8
    assert_same_run(tmp_path / "run", train("clean"))


def test_a_different_run_is_refused_and_the_folder_untouched(train, chats, tmp_path):
    run = train()
    before = contents(run)
    edited = tmp_path / "edited.jsonl"
    edited.write_text(chats.read_text().replace("Say", "Tell"))
    others = {"lr": 0.5, "lora": 2, "seed": 1, "data": edited, "model": save_model(tmp_path / "other", "qwen2")}
    for option, value in others.items():
        with pytest.raises(atoll.UserError, match=f"different run.*--{option} is"):
            train(**{option: value})
    assert contents(run) == before


def test_somebody_elses_files_are_not_overwritten(train, tmp_path):
    save_model(tmp_path / "run/model")
    before = contents(tmp_path / "run")
    with pytest.raises(atoll.UserError, match="would overwrite its model"):
        train()
    assert contents(tmp_path / "run") == before


def test_a_folder_in_use_is_refused(start, train, tmp_path):
    first = start(prepare=[hold_at(2, tmp_path / "go")]).wait_for("Starting at step 1")
    with pytest.raises(atoll.UserError, match="Another atoll is running"):
        train()
    (tmp_path / "go").touch()
    first.wait()


def test_an_unwritable_folder_is_refused(train, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(atoll.UserError, match=r"Cannot write to --out .*file/run"):
        train("file/run")


def test_a_checkpoint_that_is_copied_slowly_holds_its_own_step(start, tmp_path):
    start("lazy", prepare=[slow_copies(0.003)], checkpoint_every=3, keep_checkpoints=9).wait()
    start("blocking", prepare=[signal_at(3, signal.SIGTERM)]).wait(143)
    for name in ("weights", "optimizer"):
        path = f"checkpoints/step-00000003/{name}.safetensors"
        assert (tmp_path / "lazy" / path).read_bytes() == (tmp_path / "blocking" / path).read_bytes()


@pytest.mark.parametrize(("sync", "num_parts"), [("exact", 3), ("lowrank", 1)])
def test_a_fleet_that_loses_every_disk_resumes_from_its_store(sync, num_parts, start, train, tmp_path):
    address, store = free_address(), tmp_path / "bucket"
    common = {"store": f"file://{store}", "prepare": [signal_at(5, signal.SIGTERM)]}
    first = start("first", listen=address, min_islands=3, sync=sync, checkpoint_every=2, **common)
    wait([first, *(start(f"joiner{index}", join=address, **common) for index in range(2))], 143)
    newest = sorted(store.glob("step-*"))[-1]
    assert len(list(newest.iterdir())) == num_parts
    run, step = train(store=store), int(newest.name[5:])
    assert events(run, "resumed")[0]["step"] == step >= 5
    assert column(run)[:step] == column(tmp_path / "first") and column(run, "step") == list(range(1, 9))
    if sync == "exact":
        assert_matches(run, train("alone"))
    with pytest.raises(atoll.UserError, match="different run"):
        train("other", store=store, seed=1)


@pytest.mark.parametrize(("store", "cause"), [("nowhere://bucket", "Protocol not known"), ("/dev/null/x", "Not a dir")])
def test_a_store_that_cannot_be_used_is_refused(store, cause, train):
    with pytest.raises(atoll.UserError, match=f"--store {store}: .*{cause}"):
        train(store=store)


@pytest.fixture
def thaw(tmp_path):
    """Copies a frozen folder to `run`. Returns the model that it was trained from, and its metrics."""

    def thaw(name, model_name="model"):
        stored = Path(__file__).parent / "stored"
        shutil.copytree(stored / name, tmp_path / "run")
        model = shutil.copytree(stored / model_name, tmp_path / "model")
        byte_tokenizer().save_pretrained(model)
        # A resume gives the lines of older releases the version that they are read as.
        return model, [{"format": 1} | line for line in lines(tmp_path / "run")]

    return thaw


@pytest.mark.parametrize("version", ["checkpoint-1", "checkpoint-2"])
def test_a_stored_run_of_each_format_resumes(version, thaw, train):
    """Two islands wrote each, with `lowrank` messages in flight when they were stopped."""
    model, before = thaw(version)
    run = train(model=model)
    assert events(run, "resumed")[-1]["step"] == len(before) == 4
    assert lines(run)[:4] == before and column(run) == pytest.approx(column(train("alone", model=model)), rel=0.02)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sweep-2", {"sweep": "lr=0.01,0.003", "steps": 4}),
        ("site-2", {"sync": "cellm", "lora": 2, "sync_every": 2, "sync_feedback": "plain"}),
    ],
)
def test_a_stored_sweep_or_site_resumes(name, options, thaw, train):
    model, before = thaw(name)
    run = train("run", model=model, **options)
    # The stored adapter trains no token rows, and keeps it that way without being told.
    as_stored = {"train_tokens": "none"} if "lora" in options else {}
    clean = train("clean", model=model, **options, **as_stored)
    assert events(run, "resumed")[-1]["step"] == len(before) and lines(run)[: len(before)] == before
    for field in "loss", "grad_norm":
        assert column(run, field) == pytest.approx(column(clean, field), rel=1e-3)


def test_a_stored_run_resumes_on_its_quantized_weights(thaw, train):
    """Its metrics go two steps beyond its checkpoint, and those steps must come out the same again."""
    model, before = thaw("quantized-1", "wide-model")
    options = {"quantize": "int4", "calibrate": "none", "kernels": "torch", "schedule": "constant", "warmup": 0}
    run = train(model=model, lora=2, steps=4, **options)
    assert events(run, "resumed")[-1]["step"] == 2
    for field in "loss", "grad_norm":
        assert column(run, field) == pytest.approx([line[field] for line in before], rel=1e-4)


def test_stored_slopes_replay(thaw, train):
    """It was killed after three steps, with no checkpoint."""
    model, before = thaw("slopes-1")
    run, clean = (train(out, model=model, optimizer="zo", lr=3e-4, steps=5) for out in ("run", "clean"))
    assert events(run, "replayed")[0]["step"] == len(before) == 3 and lines(run)[:3] == before
    assert column(run) == pytest.approx(column(clean), rel=1e-4)


def test_stray_lines_in_the_metrics_are_dropped(train):
    run = train(steps=2)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('[]\n7\n{"note": "mine"}\n{"step": "two"}\n')
    assert column(train(steps=4), "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("content", [None, "{"])
def test_a_lost_record_is_named_and_the_remedy_works(content, train):
    record = train(steps=2) / "run.json"
    record.unlink() if content is None else record.write_text(content)
    with pytest.raises(UserError, match=r"run\.json is (missing|damaged)") as error:
        train(steps=4)
    record.write_text(str(error.value).split("write ")[1].split(" to it")[0])
    assert events(train(steps=4), "resumed")[0]["step"] == 2


def test_places_that_cannot_hold_checkpoints_are_refused_before_training(train, tmp_path):
    with pytest.raises(UserError, match="holds a password") as error:
        train(store="sftp://me:hunter2@example.invalid/run")
    assert "hunter2" not in str(error.value)
    with pytest.raises(UserError, match="its own checkpoints"):
        train(store=tmp_path / "run" / "checkpoints")
    (tmp_path / "run" / "checkpoints").touch()
    with pytest.raises(UserError, match="not a folder"):
        train()
    assert not column(tmp_path / "run")
