"""The command line and the Python surface."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from families import save_model
from hypothesis import given
from hypothesis import strategies as st
from processes import lines

import atoll
from atoll.cli.config import parse
from atoll.config.options import make, read_toml
from atoll.config.train import TrainConfig, as_toml
from atoll.training.sync_options import wanted_sync

ROOT = Path(__file__).parents[2]


def test_help_imports_nothing_heavy():
    check = "assert not {'torch', 'transformers', 'numpy'} & set(sys.modules)"
    code = f"import atexit, os, sys; from atoll.cli import run\ntry: run(sys.argv[1:])\nfinally: {check}"
    for arguments in (["--help"], ["train", "--help"]):
        done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "") and "usage: atoll" in done.stdout


def test_training_needs_no_flag_but_a_length(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = json.loads(command("train", steps=2, batch=2, eval_rows=4, json=True))
    assert result["eval_loss"] < result["first_eval_loss"]
    run = tmp_path / result["out"]
    assert {"config.toml", "metrics.jsonl", "events.jsonl", "checkpoints", "model"} <= {p.name for p in run.iterdir()}
    assert {"step", "time", "loss", "lr", "tokens", "islands", "bytes_sent"} <= set(lines(run)[0])
    assert tomllib.loads((run / "config.toml").read_text())["lr"] == 1e-3


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.name)
def test_examples_load(path):
    config = parse(TrainConfig, "train", [str(path)])
    wanted_sync(config)
    assert config != TrainConfig()


def test_flags_override_a_file_as_people_save_it(tmp_path):
    path = tmp_path / "run.toml"
    path.write_bytes(
        b'\xef\xbb\xbfSeq-Len = 64\r\nsteps = 3\r\n\r\n[columns]\r\nprompt = "mr"\r\ncompletion = "ref"\r\n'
    )
    config = parse(TrainConfig, "train", [str(path), "--steps", "7"])
    assert (config.seq_len, config.steps, config.column_names()) == (64, 7, {"prompt": "mr", "completion": "ref"})


def test_flags_complete_a_file_and_replace_its_alternatives(tmp_path):
    (tmp_path / "run.toml").write_text("epochs = 1\nmin_islands = 2\nbatch = 3\ndropout = false")
    flags = ["--steps=7", "--listen", "127.0.0.1:1", "--batch", "8", "--dropout"]
    expected = TrainConfig(steps=7, listen="127.0.0.1:1", min_islands=2)
    assert parse(TrainConfig, "train", [str(tmp_path / "run.toml"), *flags]) == expected


@given(st.text(min_size=1), st.floats(0, 10), st.none() | st.integers(1, 4096))
def test_a_config_survives_its_file(tmp_path_factory, text, lr, lora):
    config, path = TrainConfig(sample=text, data=text, lr=lr, lora=lora), tmp_path_factory.getbasetemp() / "c.toml"
    path.write_text(as_toml(config), encoding="utf-8")
    assert make(TrainConfig, read_toml(path)) == config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "--steps cannot be 0"),
        ({"lr": "nan"}, "--lr cannot be nan"),
        ({"epochs": 1}, "--steps or --epochs, not both"),
        ({"min_islands": 2}, "Add --listen"),
        ({"model": "/no/such/model"}, "is not a folder or a preset"),
        ({"data": "./missing.jsonl"}, "missing.jsonl"),
        ({"columns": "prompt"}, "prompt=mr,completion=ref"),
        ({"seq_len": 10**6}, "the model has only 2048 positions"),
        ({"seq_len": 4}, "no loss token"),
        ({"holdout": 9}, "leaves none of the 9 samples"),
        ({"eval_every": 2}, "nothing to evaluate on"),
        ({"sync_rank": 2}, "--sync-rank needs --sync lowrank"),
        ({"sync": "fedavg", "sync_feedback": "ef21"}, "Federated sites take --sync-feedback plain"),
        ({"sync": "fedcompass", "steps": None}, "Give the number of rounds as --steps"),
        ({"sync": "delta", "sync_feedback": "ef21"}, "--sync-feedback needs --sync streaming"),
        ({"sync": "coded", "islands": 1, "stragglers": 2}, "needs at least 3 islands, and this run has 1"),
        ({"sync": "m-sgc"}, "has 2 steps in flight"),
        ({"sync": "m-sgc", "burst": 3, "window": 3}, "must be less than --window"),
        ({"sync": "cellm"}, "Add --lora"),
        ({"site_weight": 2}, "--site-weight needs a federated run"),
        ({"delay_profile": "nowhere"}, "--delay-profile needs --sync coded"),
        ({"sweep": "lr=1,2", "sync": "lowrank"}, "--sweep needs exact gradients"),
        ({"sweep": "batch=1,2"}, "cannot vary batch"),
        ({"sweep": "lr=1"}, "from 2 to 64 runs, not 1"),
        ({"sweep": "lr=1,1.0"}, "gives one run twice"),
        ({"sweep": "lr=1,fast"}, "--lr cannot be 'fast'"),
        ({"sync": "streaming", "sync_every": 4, "sync_delay": 4}, "must be less than --sync-every"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(options, message, command, recipe, tmp_path):
    assert message in command("train", **{**recipe, **options}, out=tmp_path / "run", code=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("stepz = 3", "Did you mean steps?"), ("steps = ", "run.toml"), ("format = 2", "Upgrade"), ("", "no options")],
)
def test_a_mistake_in_a_file_is_named(text, message, command, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    assert message in command("train", tmp_path / "run.toml", code=2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"),
            "Cannot load the weights",
        ),
        (lambda folder: (folder / "model.safetensors").rename(folder / "weights.gguf"), "weights.gguf"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load the config"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "t5"}'), "causal language model"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: save_model(folder, vocab_size=100, eos_token_id=0, pad_token_id=0), "has 100 embeddings"),
    ],
)
def test_a_broken_model_is_named(damage, message, command, chats, tmp_path):
    damage(save_model(tmp_path / "model"))
    assert message in command("eval", model=tmp_path / "model", data=chats, code=2)


def test_the_dry_run_shows_the_data_and_the_needs(command, model, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = command("data", model=model, data=chats)
    assert "<|start|>assistant\n[[c<|end|>]]" in words and "max 226" in words and "memory" in words and "disk" in words
    full, lora = (json.loads(command("data", model=model, data=chats, lora=rank, json=True)) for rank in (None, 1))
    assert (full["rows"], full["scored_tokens"]) == (9, 453)
    assert full["memory_bytes"] > lora["memory_bytes"] and full["disk_bytes"] > lora["disk_bytes"]
    assert not list(tmp_path.iterdir())


def test_the_python_surface():
    assert all(hasattr(atoll, name) for name in atoll.__all__)
    with pytest.raises(atoll.UserError, match="There is no option colour"):
        atoll.train(atoll.TrainConfig(steps=1), colour="blue")
