"""atoll replaces only files that it wrote, and reads none of its own as data."""

import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from families import final_weights, save_model
from processes import column, events
from results import wait
from safetensors.torch import load_file

import atoll
from atoll.core.owned_files import RECORD
from atoll.data.corpus import Corpus
from atoll.data.prepare import ReadOptions, prepare
from atoll.models.loading.presets import byte_tokenizer
from atoll.net.rendezvous import Unreachable

STORED = Path(__file__).parent / "stored"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return {name: f"my {name}".encode() for name in names}


def forget_records(folder):
    """As an atoll that kept none would have left it."""
    for record in folder.rglob(RECORD):
        record.unlink()


def assert_is_newest(export, run):
    exported = load_file(export / "model.safetensors")
    assert all(torch.equal(exported[name], tensor) for name, tensor in final_weights(run).items())


@pytest.mark.parametrize("recorded", [True, False])
def test_the_users_files_in_a_run_outlive_its_command(recorded, train):
    options = {"lora": 2, "sweep": "lr=0.01,0.003"}
    run = train(steps=1, **options)
    mine = plant(run, "model/README.md", "model/q4.gguf", "model/onnx/a.onnx", "adapter/README.md", "base/notes.txt")
    mine |= plant(run, "sweep/plot.png", "sweep/lr=0.01/adapter/notes.txt", "report.html")
    if not recorded:
        forget_records(run)
    before = contents(run / "model")
    train(steps=1, **options)
    assert mine.items() <= contents(run).items() and not list(run.rglob("*.backup-*"))
    train(steps=2, **options)
    assert mine.items() <= contents(run).items() and not list(run.rglob("*.backup-*"))
    assert contents(run / "model")["model.safetensors"] != before["model.safetensors"]


def test_a_file_in_the_way_of_a_runs_model_is_kept_as_a_backup(train):
    run = train(steps=1)
    forget_records(run)
    plant(run, "model/generation_config.json")
    before = contents(run / "model")
    train(steps=2)
    assert_is_newest(run / "model", run)
    for name in ("generation_config.json", "model.safetensors"):
        assert (run / f"model/{name}.backup-1").read_bytes() == before[name]
        assert any(f"{name}.backup-1" in event["message"] for event in events(run, "warning"))


@pytest.mark.parametrize("held", ["same architecture", "shards", "pickle", "adapter", "saved over an export"])
def test_export_refuses_a_folder_with_another_model(held, train, command, tmp_path):
    run, out = train(steps=1), tmp_path / "out"
    if held == "saved over an export":
        command("export", run, out=out)
    files = {
        "shards": "model-00001-of-00002.safetensors",
        "pickle": "pytorch_model.bin",
        "adapter": "adapter_config.json",
    }
    plant(out, files[held]) if held in files else save_model(out)
    before = contents(out)
    assert "which atoll did not write" in command("export", run, out=out, code=2)
    assert contents(out) == before


def test_an_export_without_a_record_can_be_repeated_and_brought_up_to_date(train, command, tmp_path):
    run, out = train(steps=1), tmp_path / "out"
    command("export", run, out=out)
    plant(out, "README.md", "tokenizer_config.json")
    for steps in (1, 2):
        forget_records(out)
        before = contents(out)
        command("export", train(steps=steps), out=out)
        assert_is_newest(out, run)
        assert set(before.values()) <= set(contents(out).values())


def test_pages_traces_and_timelines_replace_only_their_own_kind(train, command, model, tmp_path):
    run = train(steps=1)
    weights = run / "model/model.safetensors"
    before = weights.read_bytes()
    plan = ["plan", "--model", model, "--hardware", "h100", "--devices", "2", "--steps", "1", "--seq-len", "64"]
    for arguments, flag in ((["report", run], "out"), (["report", run], "trace"), (plan, "timeline")):
        assert "would be overwritten" in command(*arguments, code=2, **{flag: weights})
        (tmp_path / flag).touch()
        for _ in range(2):
            command(*arguments, **{flag: tmp_path / flag})
        assert (tmp_path / flag).stat().st_size
    assert weights.read_bytes() == before


def test_generate_keeps_other_files_and_fields_added_to_its_answers(model, chats, tmp_path):
    out = tmp_path / "answers.jsonl"
    options = {"model": model, "prompts": chats, "max_tokens": 2, "out": out, "kernels": "torch"}
    out.write_text('{"format":"csv"}')
    with pytest.raises(atoll.UserError, match="not a completion"):
        atoll.generate(**options)
    assert out.read_text() == '{"format":"csv"}'
    out.unlink()
    atoll.generate(**options)
    graded = "".join(json.dumps(json.loads(line) | {"grade": 5}) + "\n" for line in out.read_text().split("\n")[:3])
    out.write_text(graded)
    atoll.generate(**options)
    assert out.read_text().startswith(graded) and out.read_text().count("\n") == 9


def test_a_joiner_gets_none_of_the_users_files_and_loses_none(train, fleet, tmp_path):
    plant(train("island0", steps=1), "base/private.txt")
    mine = plant(tmp_path / "island1", "notes.txt")
    wait(fleet(2, steps=2))
    mine |= plant(tmp_path / "island1", "base/notes.txt", "data/notes.txt", "model/README.md")
    wait(fleet(2, steps=3))
    assert mine.items() <= contents(tmp_path / "island1").items()
    assert not list((tmp_path / "island1").rglob("private.txt"))


@pytest.mark.parametrize(("data", "out"), [(".", None), (".", "."), ("**/*.json*", None)])
def test_a_run_in_its_data_folder_resumes(data, out, recipe, command, chats, tmp_path, monkeypatch):
    shutil.copy(chats, tmp_path)
    monkeypatch.chdir(tmp_path)
    options = recipe | {"data": data, "out": out, "store": "bucket", "lora": 2}
    first = atoll.train(**options | {"steps": 1})
    command("export", first.out, out="exported")
    assert atoll.train(**options | {"steps": 2}).out == first.out
    assert events(first.out, "resumed")[0]["step"] == 1


def test_a_stored_joiner_goes_on_from_its_own_tokens(train, chats, tmp_path, monkeypatch):
    """It was stopped after three of eight steps, and the island that it had joined is gone."""
    run = shutil.copytree(STORED / "joiner-1", tmp_path / "run")
    stored, fresh = Corpus(run / "data/train"), prepare(str(chats), byte_tokenizer(), ReadOptions(2048))
    assert stored.fingerprint == fresh.fingerprint
    memo = json.loads((run / "fleet.json").read_text())
    (run / "fleet.json").write_text(json.dumps(memo | {"addresses": [], "port": 0}))

    def unreachable(*_, **__):
        raise Unreachable("Nobody answers.")

    monkeypatch.setattr("atoll.training.elastic.join.Contact", unreachable)
    monkeypatch.setenv("ATOLL_TOKEN", "the token of the run that is gone")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        atoll.train(join=f"127.0.0.1:{closed.getsockname()[1]}", out=run, threads=1)
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    byte_tokenizer().save_pretrained(model)
    assert events(run, "resumed")[0]["step"] == 3
    assert column(run) == pytest.approx(column(train("alone", model=model)), rel=1e-4)
