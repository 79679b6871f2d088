"""A run that began under version 1 of the tokenization rules resumes on corrected tokens, and on nothing else."""

import json
import shutil
from pathlib import Path

import pytest
from processes import events, free_address, lines

import atoll
from atoll.core.errors import UserError
from atoll.models.loading.presets import byte_tokenizer

STORED = Path(__file__).parent / "stored"
RECIPE = {"steps": 4, "batch": 4, "lr": 0.01, "holdout": 2, "threads": 1, "dtype": "float32"}
# Its template ends a turn with the next role's token, which version 1 did not train, and drops words beside a call.
FIXTURE = STORED / "tokens-1"


@pytest.fixture
def options(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    byte_tokenizer().save_pretrained(model)
    shutil.copyfile(FIXTURE / "chat_template.jinja", model / "chat_template.jinja")
    return {**RECIPE, "model": model, "data": tmp_path / "chats.jsonl", "out": tmp_path / "run"}


def corrections(run):
    return [event for event in events(run, "note") if "corrected tokens" in event["message"]]


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_it_resumes_on_corrected_tokens_and_says_so(options):
    run = options["out"]
    identity = json.loads((run / "run.json").read_text())["identity"]
    (before,) = events(run, "data")
    atoll.train(**options)

    assert events(run, "resumed")[-1]["step"] == 2
    assert len(corrections(run)) == 1
    assert events(run, "data")[-1]["tokens"] > before["tokens"]
    assert json.loads((run / "run.json").read_text())["identity"] == identity

    atoll.train(**options | {"steps": 5})
    assert events(run, "resumed")[-1]["step"] == 4
    # Version 1 did not read this mark, so only the record of the corrected tokens shows the change.
    replace_in(options["data"], '"loss": false', '"loss": true')
    with pytest.raises(UserError, match=r"different run: now --data"):
        atoll.train(**options | {"steps": 6})


def test_it_resumes_without_the_test_rows_that_it_began_with(options):
    """Version 1 did not read a `split` column, so the stored run is also that of this file."""
    first, *others = options["data"].read_text().splitlines()
    options["data"].write_text("\n".join([json.dumps(json.loads(first) | {"split": "test"}), *others]))
    (before,) = events(options["out"], "data")
    atoll.train(**options)
    assert events(options["out"], "resumed")[-1]["step"] == 2
    assert events(options["out"], "data")[-1]["rows"] == before["rows"] - 1


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("chats.jsonl", "Again.", "Again!"),
        ("model/chat_template.jinja", "{% endfor %}", " {% endfor %}"),
        ("model/tokenizer.json", '"a": 64,\n      "b": 65', '"a": 65,\n      "b": 64'),
    ],
    ids=["data", "template", "tokenizer"],
)
def test_a_real_change_is_still_refused(options, tmp_path, name, old, new):
    replace_in(tmp_path / name, old, new)
    with pytest.raises(UserError, match=r"different run: now --data"):
        atoll.train(**options)


def test_a_new_run_does_not_take_changed_marks_for_a_correction(train, tmp_path):
    data = tmp_path / "marked.jsonl"
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "loss": True}]
    data.write_text(json.dumps({"messages": [*turns, turns[0], {"role": "assistant", "content": "c"}]}))
    train(data=data, steps=1)
    replace_in(data, "true", "false")
    with pytest.raises(UserError, match="different run"):
        train(data=data, steps=2)


def test_a_run_of_rl_resumes_on_corrected_prompts(options, tmp_path):
    run = tmp_path / "rl"
    recipe = {"reward": "exact", "batch": 2, "group_size": 2, "max_tokens": 4, "lr": 0.01, "dtype": "float32"}
    atoll.rl(model=options["model"], data=tmp_path / "prompts.jsonl", out=run, steps=2, threads=1, **recipe)
    assert events(run, "resumed")[-1]["step"] == 1
    assert len(corrections(run)) == 1


@pytest.mark.slow
def test_a_joiner_trains_on_the_corrected_tokens(options, start, tmp_path):
    address = free_address()
    first = start(**options, listen=address, min_islands=2)
    joiner = start("joiner", join=address, data=options["data"])
    first.wait()
    joiner.wait()
    assert lines(tmp_path / "joiner")[-1]["loss"] == lines(options["out"])[-1]["loss"]
