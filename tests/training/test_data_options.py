"""Repeated flags, the holdout, the default sequence length and the built-in text, through the commands."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from families import save_model
from processes import column, events

import atoll
from atoll.cli.config import parse
from atoll.config.options import read_toml
from atoll.config.serve import GenerateConfig, ServeConfig
from atoll.config.train import TrainConfig
from atoll.training.job import prepare_job
from atoll.training.memory import seq_len


def write(path, answers):
    path.write_text("".join(json.dumps({"prompt": f"Q{n}", "completion": a}) + "\n" for n, a in enumerate(answers)))
    return path


def as_the_last_release_wrote_it(run):
    record = json.loads((run / "run.json").read_text())
    del record["start"]
    (run / "run.json").write_text(json.dumps(record))


def test_a_repeated_flag_collects_its_values(tmp_path):
    (tmp_path / "run.toml").write_text('data = ["a", "b"]\neval_data = ["c"]')
    from_file = parse(TrainConfig, "train", [str(tmp_path / "run.toml")])
    assert (from_file.data, from_file.eval_data) == (("a", "b"), "c")
    flags = ["--data", "a", "--lr", "1", "--data=b", "--eval_data", "c", "--lr=1"]
    assert parse(TrainConfig, "train", flags) == replace(from_file, lr=1.0)
    assert parse(TrainConfig, "train", ["--data", "a", "b", "--data", "c"]).data == ("a", "b", "c")
    assert parse(GenerateConfig, "generate", ["--stop", "a", "b", "--stop=--c"]).stop == ("a", "b", "--c")
    assert parse(ServeConfig, "serve", ["--adapters", "a=x", "--adapters", "b=y"]).adapters == ("a=x", "b=y")


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("train --lr 1 --lr=2", "--lr"),
        ("train --dropout --no-dropout", "--dropout"),
        ("eval --seq-len 8 --seq_len 9", "--seq-len"),
        ("rl --loss dapo --loss gspo", "--loss"),
        ("serve --model a --model b", "--model"),
        ("export --out a run --out b", "--out"),
        ("report run --out a --out b", "--out"),
    ],
)
def test_a_flag_that_contradicts_itself_is_refused(command, line, flag):
    assert f"{flag} is given more than once" in command(*line.split(), code=2)


def test_a_mix_trains_and_resumes_in_its_default_folder(recipe, chats, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Side by side, or the name of pytest's folder would mark one of them as test data.
    chats = shutil.copy(chats, tmp_path)
    options = recipe | {"data": [chats, write(Path("more.jsonl"), "ab")]}
    run = Path(atoll.train(**options | {"steps": 1}).out)
    assert events(run, "data")[0]["rows"] == 11
    assert read_toml(run / "config.toml")["data"] == [str(chats), str(tmp_path / "more.jsonl")]
    assert atoll.train(**options | {"steps": 2}).out == str(run)
    command("train", run / "config.toml", steps=3)
    assert column(run, "step") == [1, 2, 3]


def test_one_folder_serves_as_data_and_as_evaluation_data(recipe, command, tmp_path):
    write(tmp_path / "train.jsonl", "abc")
    write(tmp_path / "test.jsonl", "de")
    job = prepare_job(TrainConfig(**recipe | {"data": tmp_path, "eval_data": tmp_path}))
    assert (len(job.corpus), len(job.eval_corpus)) == (3, 2)
    assert json.loads(command("eval", model=recipe["model"], data=tmp_path, json=True))["rows"] == 2


def test_held_out_rows_are_a_sample_and_are_never_trained_on(recipe, tmp_path):
    options = recipe | {"data": write(tmp_path / "a.jsonl", "a" * 100), "holdout": 0.1, "steps": None, "epochs": 1}
    job = prepare_job(TrainConfig(**options))
    held_out = job.held_out[1]
    trained = [row for step in range(1, job.steps + 1) for row in job.rows(step)]
    assert len(held_out) == 10 and min(held_out) < 50
    assert sorted([*trained, *held_out]) == list(range(100))
    assert prepare_job(TrainConfig(**options, holdout_split="last")).held_out[1] == range(90, 100)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = save_model(folder / "model", max_position_embeddings=5000)
    return {"model": model, "data": write(folder / "a.jsonl", ["a" * 2500, "b", "c"]), "steps": 1, "batch": 3}


def test_a_long_conversation_is_kept_whole_up_to_the_context(long, train, command, tmp_path):
    assert events(train(**long), "data")[0]["scored_tokens"] == 2502 + 3
    assert events(train(**long | {"steps": 2}), "resumed")
    assert json.loads(command("eval", model=long["model"], data=long["data"], json=True))["tokens"] == 2502 + 3
    longer = prepare_job(TrainConfig(model=long["model"], data=write(tmp_path / "b.jsonl", ["a" * 6000])))
    assert (longer.config.seq_len, longer.corpus.stats.rows_cut) == (5000, 1)
    (tmp_path / "a.txt").write_text("a" * 6000)
    assert prepare_job(TrainConfig(model=long["model"], data=tmp_path / "a.txt")).config.seq_len == 2048


def test_the_default_length_stays_within_memory_and_a_resumed_run_keeps_it(long, train, monkeypatch):
    fit_job = seq_len.fit_job

    def fit_short_rows(job, device, scratch):
        fit = fit_job(job, device, scratch)
        return replace(fit, sizing=replace(fit.sizing, fits=job.corpus.lengths.max() <= 2048))

    with monkeypatch.context() as patch:
        patch.setattr(seq_len, "fit_job", fit_short_rows)
        run = train(**long)
    assert any("--seq-len is 2,048, since" in note["message"] for note in events(run, "note"))
    assert events(train(**long | {"steps": 2}), "resumed")
    assert read_toml(run / "config.toml")["seq_len"] == 2048


def test_a_prompt_that_does_not_fit_in_memory_can_be_held_out(long, tmp_path, monkeypatch):
    fit_job = seq_len.fit_job

    def fit_nothing(job, device, scratch):
        fit = fit_job(job, device, scratch)
        return replace(fit, sizing=replace(fit.sizing, fits=False))

    monkeypatch.setattr(seq_len, "fit_job", fit_nothing)
    data = write(tmp_path / "a.jsonl", "abc")
    data.write_text(data.read_text() + json.dumps({"prompt": "q" * 4500, "completion": "a"}))
    job = seq_len.prepare_job_in_memory(TrainConfig(model=long["model"], data=data, holdout=1))
    assert (job.config.seq_len, job.config.holdout_split, job.num_rows) == (2048, "sample", 2)


def test_a_plan_reads_its_data_with_the_given_chat_template(model, chats, tmp_path):
    (tmp_path / "broken.jinja").write_text("{{ raise_exception('given template') }}")
    with pytest.raises(atoll.UserError, match="template"):
        atoll.plan(model=model, hardware="h100", devices=1, data=chats, chat_template=tmp_path / "broken.jinja")


def test_a_run_of_the_last_release_keeps_its_split_and_its_length(long, train):
    run = train(**long, holdout=1, holdout_split="last", seq_len=2048)
    as_the_last_release_wrote_it(run)
    for steps in (2, 3):
        config = read_toml(train(**long | {"steps": steps}, holdout=1) / "config.toml")
        assert (config["holdout_split"], config["seq_len"]) == ("last", 2048)
    assert len(events(run, "resumed")) == 2


@pytest.mark.parametrize("verb", ["train", "eval", "data"])
def test_a_real_model_needs_data(verb, model, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Give --data" in command(verb, model=model, code=2)
    assert not list(tmp_path.iterdir())


def test_a_run_that_began_on_the_built_in_text_resumes_without_data(train):
    options = {"steps": 1, "eval_rows": 1, "batch": 1}
    run = train(data="builtin:train", eval_data="builtin:eval", seq_len=256, **options)
    as_the_last_release_wrote_it(run)
    assert events(train(data=None, **options | {"steps": 2}), "resumed")


def test_a_planned_command_does_not_train_on_the_built_in_text(model, command, tmp_path):
    planned = atoll.plan(model=model, hardware="h100", devices=1, steps=1)["plans"][0]["command"]
    assert "no file or folder 'YOUR_DATA'" in command(*shlex.split(planned)[1:], out=tmp_path / "run", code=2)
