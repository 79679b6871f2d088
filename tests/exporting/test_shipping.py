"""Model cards, and --push-to-hub with the real client against a mock of the hub."""

import json
import re
import shutil
import socket

import pytest
import torch
from gguf_models import writable_model
from hub_mock import READ_TOKEN, WRITE_TOKEN, HubMock, Repo, use_hub_mock
from huggingface_hub import ModelCard, hf_hub_download
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM

import atoll
from atoll.core.errors import AtollError, UserError
from atoll.models.loading.presets import byte_tokenizer
from atoll.scoring.stored import MetricChange, RunSummary, SampleCompletions, format_metric, write_summary
from atoll.shipping import card
from atoll.shipping.origin import Origin

pytestmark = pytest.mark.slow

BASE = "maker/base"
BASE_CARD = b"---\nlicense: other\nlicense_name: maker-terms\nlicense_link: LICENSE\n---\nTheir words."
PRIVATE = "swordfish"
RECIPE = {"steps": 2, "batch": 4, "lr": 0.01, "dtype": "float32", "threads": 1}
QUICK = {"threads": 1, "check_tokens": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    writable_model("llama").save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "README.md").write_bytes(BASE_CARD)
    (folder / "LICENSE").write_text("The terms.")
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "chats.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"{PRIVATE} {n}", "completion": PRIVATE}) + "\n" for n in range(12)))
    return path


@pytest.fixture(scope="module")
def run(model, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora") / "run"
    atoll.train(model=model, data=data, out=out, holdout=4, lora=2, dora=True, lora_targets="attention", **RECIPE)
    return out


@pytest.fixture(autouse=True)
def hub(model, tmp_path, monkeypatch):
    resolve = socket.getaddrinfo

    def only_loopback(host, *others, **options):
        assert host == "127.0.0.1"
        return resolve(host, *others, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    mock = HubMock()
    mock.repos[BASE] = Repo(private=False).commit("Theirs", {path.name: path.read_bytes() for path in model.iterdir()})
    use_hub_mock(mock.endpoint, tmp_path / "hub", monkeypatch.setattr, monkeypatch.setenv)
    yield mock
    mock.close()


def run_usage(text, path=None):
    """Runs the card's Python, and returns the model that it has loaded."""
    code = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1].replace("max_new_tokens=64", "max_new_tokens=2")
    variables = {}
    exec(code.replace('"PATH"', repr(str(path))), variables)
    return variables["model"]


def assert_nothing_private(files, tmp_path_factory):
    for name, content in files.items():
        for text in (str(tmp_path_factory.getbasetemp()), PRIVATE, WRITE_TOKEN, "127.0.0.1"):
            assert text.encode() not in content, (name, text)


def test_a_run_is_uploaded_privately_and_loads_from_the_hub(hub, data, tmp_path, tmp_path_factory):
    out = tmp_path / "run"
    options = {"model": BASE, "data": data, "out": out, "holdout": 4, "lora": 2, "sample": PRIVATE, **RECIPE}
    atoll.train(**options)
    for name in ("model/notes.txt", "model/README.md", "adapter/LICENSE"):
        (out / name).write_text(PRIVATE)
    result = atoll.train(**options, push_to_hub="me/tuned")

    repo = hub.repos["me/tuned"]
    assert result.hub_url == f"{hub.endpoint}/me/tuned" and repo.private
    assert_nothing_private(repo.files, tmp_path_factory)
    assert (out / "model/README.md").read_text() == (out / "adapter/LICENSE").read_text() == PRIVATE
    assert "me/tuned" not in (out / "config.toml").read_text()
    assert repo.files["LICENSE"] == b"The terms."
    assert repo.files["adapter/adapter_config.json"] == (out / "adapter/adapter_config.json").read_bytes()
    text = repo.files["README.md"].decode()
    assert ModelCard(text).data.to_dict() == {
        "base_model": BASE,
        "base_model_relation": "finetune",
        "library_name": "transformers",
        "license": "other",
        "license_name": "maker-terms",
        "license_link": "LICENSE",
        "pipeline_tag": "text-generation",
        "tags": ["atoll", "sft", "lora"],
    }
    assert f"| `eval_loss` | {result.first_eval_loss:.4f} | {result.eval_loss:.4f} |" in text
    assert "`chats.jsonl` (12 samples)" in text and "| `--lr` | `0.01` |" in text and hub.repos[BASE].sha in text
    trained = AutoModelForCausalLM.from_pretrained(out / "model")
    torch.testing.assert_close(run_usage(text).state_dict(), trained.state_dict())


def test_a_local_base_gives_its_license_and_not_its_path(run, hub, tmp_path, tmp_path_factory):
    atoll.export(run, out=tmp_path / "out", dtype="bfloat16", push_to_hub="me/tuned", **QUICK)
    files = hub.repos["me/tuned"].files
    assert_nothing_private(files, tmp_path_factory)
    assert json.loads(files["adapter/adapter_config.json"])["base_model_name_or_path"] is None
    for folder in (run / "model", run / "adapter", tmp_path / "out"):
        text = (folder / "README.md").read_text()
        assert_nothing_private({folder: text.encode()}, tmp_path_factory)
        assert (ModelCard(text).data.base_model, ModelCard(text).data.license_name) == (None, "maker-terms")
        assert "| `--dora` | on |" in text and (folder / "LICENSE").read_text() == "The terms."
        assert hasattr(run_usage(text, folder), "peft_config") == (folder.name == "adapter")


def test_metrics_are_shown_only_beside_the_weights_that_they_measured(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    metrics = {"chrf": MetricChange(12.5, 40.25, (20.0, 35.5))}
    for step, is_shown in ((2, True), (1, False)):
        sample = SampleCompletions(PRIVATE, PRIVATE, PRIVATE)
        write_summary(copy, RunSummary(step=step, last_step=2, metrics=metrics, num_prompts=4, sample=sample))
        atoll.export(copy, out=tmp_path / "out", **QUICK)
        text = (tmp_path / "out/README.md").read_text()
        assert ("| `chrf` | 12.50 | 40.25 | +20 to +35.5 |" in text) == is_shown and PRIVATE not in text


def test_the_card_of_a_preference_run_on_a_mix_has_the_metrics_of_its_result(model, tmp_path, tmp_path_factory):
    rows = [{"question": f"{PRIVATE} {n}", "chosen": PRIVATE, "rejected": "no"} for n in range(8)]
    for name in ("first", "second"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = [f"{tmp_path / name}.jsonl::prompt=question" for name in ("first", "second")]
    (tmp_path / "metric.py").write_text("def size(completion, row):\n    return 1 + sum(completion.encode())\n")
    options = {"metric": f"{tmp_path}/metric.py:size", "metric_tokens": 8, "kernels": "torch"}
    options |= {"lora": 2, "lora_dropout": 0.1, "dora": True}
    result = atoll.train(model=model, data=data, eval_data=data[0], out=tmp_path / "run", **options, **RECIPE)
    text = (tmp_path / "run/model/README.md").read_text()
    assert_nothing_private({"card": text.encode()}, tmp_path_factory)
    assert "dpo" in ModelCard(text).data.tags and "`first.jsonl`, `second.jsonl`" in text
    assert "| `--beta` | `0.1` |" in text
    before, after = (format_metric(metrics["size"]) for metrics in (result.first_metrics, result.metrics))
    assert f"| `size` | {before} | {after} |" in text


def test_the_license_outlasts_the_base_model(model, data, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    atoll.train(model=base, data=data, out=tmp_path / "run", **RECIPE)
    shutil.rmtree(base)
    (tmp_path / "run/model/NOTICE").write_text(PRIVATE)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/LICENSE").write_text("Mine.")
    atoll.export(tmp_path / "run", out=tmp_path / "out", **QUICK)
    assert ModelCard.load(tmp_path / "out/README.md").data.license_name == "maker-terms"
    assert (tmp_path / "out/LICENSE").read_text() == "Mine." and not (tmp_path / "out/NOTICE").exists()


def test_the_license_is_fetched_though_another_program_has_cached_the_card(hub):
    hf_hub_download(BASE, "README.md")
    assert Origin.of(BASE).license_files == {"LICENSE": b"The terms."}


def test_rl_uploads_its_model_and_names_its_reward_without_the_file(hub, model, tmp_path, tmp_path_factory):
    (tmp_path / "rewards.py").write_text("def length(completion, row):\n    return len(completion)\n")
    options = {"reward": f"{tmp_path}/rewards.py:length", "group_size": 2, "max_tokens": 4, "kernels": "torch"}
    options |= RECIPE | {"steps": 1, "batch": 1, "push_to_hub": "me/tuned"}
    assert atoll.rl(model=model, data=[{"prompt": PRIVATE}], out=tmp_path / "run", **options)["hub_url"]
    files = hub.repos["me/tuned"].files
    assert_nothing_private(files, tmp_path_factory)
    text = files["README.md"].decode()
    assert "reinforcement learning" in text and "| `--reward` | `length` |" in text and "rows given in Python" in text


@pytest.mark.parametrize(
    ("token", "name", "reason"),
    [
        ("", "me/new", "needs a token"),
        ("hf_wrong", "me/new", "401"),
        (READ_TOKEN, "me/new", "may write"),
        (READ_TOKEN, "me/empty", "may write"),
        (WRITE_TOKEN, "others/new", "no right to write under others"),
        (WRITE_TOKEN, "me/public", "is public. Add --hub-public"),
        (WRITE_TOKEN, "me/used", "holds pytorch_model.bin, which atoll did not upload"),
        (WRITE_TOKEN, "new", "OWNER/NAME"),
    ],
)
def test_access_is_checked_before_training(token, name, reason, hub, model, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repos |= {"me/empty": Repo(), "me/public": Repo(private=False)}
    hub.repos["me/used"] = Repo().commit("Mine", {"pytorch_model.bin": b"weights"})
    with pytest.raises(UserError, match=reason):
        atoll.train(model=model, data=data, out=tmp_path / "run", push_to_hub=name, **RECIPE)
    assert not (tmp_path / "run/checkpoints").exists() and "me/new" not in hub.repos


def test_a_failed_upload_loses_nothing_and_the_same_command_repeats_it(hub, model, data, tmp_path):
    options = {"model": model, "data": data, "out": tmp_path / "run", "push_to_hub": "me/tuned", "hub_public": True}
    hub.refuses_blobs = True
    with pytest.raises(AtollError, match=r"is saved in .* Storage limit reached") as failure:
        atoll.train(**options, **RECIPE)
    repo = hub.repos["me/tuned"]
    assert "secret" not in str(failure.value) and list(repo.files) == [".gitattributes"] and not repo.private
    weights = (tmp_path / "run/model/model.safetensors").read_bytes()
    hub.refuses_blobs = False
    for _ in range(2):
        atoll.train(**options, **RECIPE)
        assert repo.files["model.safetensors"] == weights and repo.num_commits == 2


def test_a_later_upload_replaces_only_atolls_own_files(run, model, hub, tmp_path):
    def push(origin, out, **options):
        return atoll.export(origin, out=tmp_path / out, push_to_hub="me/tuned", **QUICK, **options)

    push(run, "ollama", format="ollama")
    repo = hub.repos["me/tuned"]
    assert b"ollama create" in repo.files["README.md"] and "Modelfile" in repo.files
    push(run, "lora")
    push(run, "half.gguf", format="gguf", dtype="float16")
    assert b"from_pretrained" in repo.files["README.md"] and "adapter/adapter_config.json" in repo.files

    repo.commit("Edit", {"README.md": b"Mine.", "notes.json": b"{}", "mine.gguf": b"mine"})
    push(model, "plain")
    assert not [name for name in repo.files if name.startswith("adapter/")]
    assert {"model.gguf", "half.gguf", "notes.json"} < repo.files.keys() and repo.files["README.md"] == b"Mine."
    with pytest.raises(UserError, match=r"holds mine\.gguf"):
        push(run, "mine.gguf", format="gguf")


@pytest.mark.parametrize(
    "text", ["<script>a</script>", "a` ![b](c) `", "a|b \\| <i>", "a\n\n# b\n```\n<b>", "``", "\x1b[2J\udcff"]
)
def test_users_text_stays_text(text):
    def tags(name):
        results = {name: MetricChange(0, 1)}
        training = card.Training(name, 1, {"--lora-targets": name}, [name], [name], results=results)
        weights = card.Weights("gguf", gguf_files=[name])
        content = ModelCard(card.ModelCard(Origin(name), training, name).files(weights)["README.md"].decode()).text
        return re.findall(r"<[^>]*>", MarkdownIt("commonmark").enable("table").render(content))

    assert tags(text) == tags("plain")


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ("\ufeff---\r\nlicense: Apache-2.0\r\n---\r\n", {"license": "apache-2.0"}),
        ("---\nlicense: Our Terms\nlicense_link: /srv/terms\n---\n", {"license": "other", "license_name": "our-terms"}),
        ("---\nlicense: [mit, {a: b}]\nlicense_link: https://a.example/b?key=c\n---\n", {"license": "mit"}),
        ("---\nlicense: [\n---\n", {}),
        ("No metadata.", {}),
    ],
)
def test_only_a_valid_license_is_carried_over(metadata, expected, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "README.md").write_bytes(metadata.encode())
    assert Origin.of(str(tmp_path)).license == expected
