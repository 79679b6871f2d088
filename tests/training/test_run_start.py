"""What a run fixes when it starts: the template's date, the hub's commit and the base model."""

import json
import shutil
from datetime import date, datetime, timedelta
from functools import partial

import pytest
import torch
from families import save_model
from faults import hold_at
from hub_cache import use_hub_cache
from hypothesis import given
from hypothesis import strategies as st
from processes import column, events, free_address, lines
from results import wait
from safetensors.torch import load_file

import atoll
from atoll.chat.template import ChatTemplate
from atoll.models.adapters.peft_model import merged_folder
from atoll.models.loading import source
from atoll.models.loading.presets import byte_tokenizer

EARLIER = date.today() - timedelta(days=40)
NAME, FIRST, SECOND = "owner/model", "a" * 40, "b" * 40


class _Earlier(date):
    @classmethod
    def today(cls):
        return EARLIER


@pytest.fixture
def earlier(monkeypatch, tmp_path):
    """Calls a function 40 days ago. What follows has an empty cache, as on another machine."""

    def earlier(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setenv("ATOLL_CACHE", str(tmp_path / "earlier-cache"))
            patch.setattr("atoll.training.job.inputs.date", _Earlier)
            patch.setattr("atoll.serving.offline.resume.date", _Earlier)
            return function(*arguments, **options)

    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return earlier


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    folder, tokenizer = save_model(tmp_path_factory.mktemp("dated")), byte_tokenizer()
    tokenizer.chat_template = "Today is {{ strftime_now('%d %b %Y') }}." + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return folder


@given(st.lists(st.sampled_from(["%Y", "%m", "%-d", "%d", "%B", "%b", "%A", "%H", "%%", "-", " d", ", "]), max_size=6))
def test_a_fixed_date_is_printed_as_strftime_would(pieces):
    tokenizer, pattern = byte_tokenizer(), "".join(pieces)
    plain = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    tokenizer.chat_template = (
        "  {% macro now() %}{{ strftime_now(messages[0].get('pattern', '')) }}{% endmacro %}"
        "{{ '\\n' + now() if strftime_now is defined }}" + tokenizer.chat_template
    )
    text = ChatTemplate(tokenizer, date(2024, 7, 6)).render([{"role": "user", "content": "Hi", "pattern": pattern}])
    assert text == f"\n{datetime(2024, 7, 6).strftime(pattern)}{plain}"


def forget_start(run):
    """As an atoll that recorded none would have left it."""
    record = json.loads((run / "run.json").read_text())
    del record["start"]
    (run / "run.json").write_text(json.dumps(record))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["out", "default", "store", "unrecorded"])
def test_a_template_that_prints_the_date_resumes_on_another_day(where, earlier, dated, recipe, tmp_path):
    options = recipe | {"model": dated, "out": None if where == "default" else "run"}
    options["store"] = "bucket" if where == "store" else None
    run = tmp_path / earlier(atoll.train, **options | {"steps": 1}).out
    if where == "store":
        shutil.rmtree(run)
    if where == "unrecorded":
        forget_start(run)
        then = datetime.fromisoformat(f"{EARLIER}T12:00").timestamp()
        (run / "metrics.jsonl").write_text(json.dumps(lines(run)[0] | {"time": then}) + "\n")
    atoll.train(**options | {"steps": 2})
    assert events(run, "resumed")[0]["step"] == 1
    assert f'template_date = "{EARLIER}"' in (run / "config.toml").read_text()
    assert "strftime_now" in (run / "model/chat_template.jinja").read_text()


def test_a_new_run_takes_todays_date_or_the_one_given(earlier, dated, command, chats):
    earlier(command, "data", model=dated, data=chats)
    assert f"{date.today():%d %b %Y}" in command("data", model=dated, data=chats)
    assert "03 Feb 2020" in command("data", model=dated, data=chats, template_date="2020-02-03")
    assert "Give a date" in command("data", model=dated, data=chats, template_date="2020-02-30", code=2)


def test_a_joiner_reads_its_own_data_with_the_runs_date(earlier, dated, train, start, chats, tmp_path):
    earlier(train, model=dated, steps=1)
    address = free_address()
    wait([start(model=dated, steps=2, listen=address, min_islands=2), start("joiner", join=address, data=chats)])
    assert column(tmp_path / "joiner", "islands")[-1] == 2


@pytest.mark.slow
def test_rl_resumes_on_another_day(earlier, dated, chats, tmp_path):
    (tmp_path / "reward.py").write_text("def score(completion, row):\n    return len(completion)\n")
    options = {"model": dated, "data": chats, "reward": "reward.py:score", "batch": 2, "group_size": 2}
    options |= {"max_tokens": 3, "threads": 1, "out": "run"}
    earlier(atoll.rl, steps=1, **options)
    atoll.rl(steps=2, **options)
    assert events(tmp_path / "run", "resumed")[0]["step"] == 1
    assert f'template_date = "{EARLIER}"' in (tmp_path / "run/config.toml").read_text()


@pytest.mark.parametrize("recorded", [True, False])
def test_generate_resumes_on_another_day(recorded, earlier, dated, chats, tmp_path):
    out = tmp_path / "answers.jsonl"
    options = {"model": dated, "prompts": chats, "chat": True, "max_tokens": 2, "out": out, "kernels": "torch"}
    whole = earlier(atoll.generate, **options)
    answers = lines(tmp_path, "key", out.name)
    assert answers[0]["template_date"] == str(EARLIER)
    kept = [{key: value for key, value in line.items() if recorded or key != "template_date"} for line in answers[:4]]
    out.write_text("".join(json.dumps(line) + "\n" for line in kept))
    assert atoll.generate(**options)["outputs"] == whole["outputs"]
    assert lines(tmp_path, "key", out.name)[4:] == answers[4:]


@pytest.fixture
def push(tmp_path, monkeypatch):
    """Gives the hub model a commit, as the Hugging Face cache would hold it after a download. It starts with one."""
    use_hub_cache(tmp_path / "hub", monkeypatch.setattr)
    monkeypatch.chdir(tmp_path)
    repository = tmp_path / "hub/models--owner--model"
    (repository / "refs").mkdir(parents=True)

    def push(commit, *branches):
        for branch in ("main", *branches):
            (repository / "refs" / branch).write_text(commit)
        return save_model(repository / "snapshots" / commit, initializer_range=0.1 if commit == FIRST else 0.5)

    push(FIRST, "v1", "dev")
    return push


def assert_same_model(folder, other):
    torch.testing.assert_close(load_file(folder / "model.safetensors"), load_file(other / "model.safetensors"))


@pytest.mark.parametrize(
    ("name", "out", "recorded"), [(NAME, "run", True), (f"{NAME}@dev", None, True), (NAME, None, False)]
)
def test_a_run_stays_on_its_commit(name, out, recorded, push, recipe, train, command, tmp_path):
    options = {"lora": 2, "schedule": "constant", "warmup": 0}
    clean = train("clean", model=NAME, steps=2, **options)
    run = tmp_path / atoll.train(**recipe | options | {"model": name, "out": out, "steps": 1}).out
    assert f'model = "{NAME}@{FIRST}"' in (run / "config.toml").read_text()
    if not recorded:
        forget_start(run)
        (run / "config.toml").write_text((run / "config.toml").read_text().replace(f"@{FIRST}", ""))
    push(SECOND, "dev")
    command("export", run, out=tmp_path / "exported")
    assert_same_model(tmp_path / "exported", run / "model")
    atoll.train(**recipe | options | {"model": name, "out": out, "steps": 2})
    assert_same_model(run / "model", clean / "model")
    assert_same_model(merged_folder(str(run / "adapter")), clean / "model")
    with pytest.raises(atoll.UserError, match=r"different run: now --model"):
        train(run, model=f"{NAME}@{SECOND}", **options)


def test_every_verb_takes_a_revision(push, command, chats):
    first = source.resolve(NAME)
    push(SECOND)
    evaluate = partial(command, "eval", data=chats, json=True)
    losses = [json.loads(evaluate(model=model))["loss"] for model in (first, f"{NAME}@v1", f"{NAME}@{FIRST}", NAME)]
    assert losses[0] == losses[1] == losses[2] != losses[3]
    command("data", model=f"{NAME}@v1", data=chats)
    command("plan", model=f"{NAME}@v1", hardware="h100", steps=1, seq_len=64)
    assert merged_folder(f"{NAME}@v1") == first
    for revision in ("v9", "", "../x"):
        assert f"--model {NAME}@{revision} is not" in evaluate(model=f"{NAME}@{revision}", code=2)


def test_generate_stays_on_its_commit(push, chats, tmp_path):
    out = tmp_path / "answers.jsonl"
    options = {"model": NAME, "prompts": chats, "max_tokens": 4, "out": out, "kernels": "torch"}
    whole = atoll.generate(**options)
    out.write_text(out.read_text().split("\n")[0])
    push(SECOND)
    assert atoll.generate(**options)["outputs"] == whole["outputs"]


def test_adapters_name_the_hub_model_and_no_local_path(push, start, tmp_path):
    address, prepare = free_address(), [partial(use_hub_cache, tmp_path / "hub")]
    first = start(prepare=prepare, model=NAME, lora=2, steps=1, listen=address, min_islands=2)
    wait([first, start("joiner", prepare=prepare, join=address)])
    for run in (tmp_path / "run", tmp_path / "joiner"):
        settings = json.loads((run / "adapter/adapter_config.json").read_text())
        assert (settings["base_model_name_or_path"], settings["revision"]) == (NAME, FIRST)
        card = (run / "adapter/README.md").read_text()
        assert f"base_model: {NAME}\n" in card and FIRST in card
        for path in [*(run / "adapter").iterdir(), *(run / "model").iterdir()]:
            assert bytes(tmp_path) not in path.read_bytes(), path


def edit_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))


@pytest.mark.parametrize("change", [shutil.rmtree, partial(edit_config, rms_norm_eps=0.5)])
def test_what_happens_to_the_base_in_mid_run_does_not_reach_the_export(change, start, train, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    running = start(prepare=[hold_at(2, tmp_path / "go")], model=base, lora=2, steps=3).wait_for("Starting at step 1")
    change(base)
    (tmp_path / "go").touch()
    running.wait()
    run, clean = tmp_path / "run", train("clean", lora=2, steps=3)
    assert_same_model(run / "model", clean / "model")
    for name in ("adapter/adapter_model.safetensors", "model/config.json"):
        assert (run / name).read_bytes() == (clean / name).read_bytes()


@pytest.mark.parametrize("tied", [True, False])
def test_the_adapter_is_exported_without_its_base(tied, train, command, tmp_path):
    base = save_model(tmp_path / "base", tie_word_embeddings=tied)
    edit_config(base, tie_word_embeddings=True)
    run = train(model=base, lora=2, train_embeddings=True, steps=1)
    shutil.rmtree(base)
    assert "adapter, but no merged model" in command("export", run, out=tmp_path / "out", code=2)
    exported, own = (load_file(folder / "adapter/adapter_model.safetensors") for folder in (tmp_path / "out", run))
    torch.testing.assert_close(exported, own, rtol=0, atol=0)


@pytest.mark.parametrize("where", ["out", "store", "unrecorded"])
def test_an_edited_config_is_refused_and_one_saved_again_is_not(where, train, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    options = {"model": base, "store": tmp_path / "bucket" if where == "store" else None}
    run = train(steps=1, **options)
    original = (run / "base/config.json").read_text()
    if where == "unrecorded":
        forget_start(run)
    edit_config(base, hidden_act="gelu")
    with pytest.raises(atoll.UserError, match=r"config\.json has changed\. Now hidden_act is gelu, not silu"):
        train("other" if where == "store" else "run", steps=2, **options)
    assert (run / "base/config.json").read_text() == original
    settings = json.loads(original) | {"transformers_version": "9.0.0", "use_cache": False}
    del settings["hidden_act"]
    (base / "config.json").write_text(json.dumps(settings))
    assert events(train(steps=2, **options), "resumed")[0]["step"] == 1
