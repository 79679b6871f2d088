"""Each verb of the `atoll` command, once from end to end."""

import json

import pytest
from families import assert_same_weights, save_model, stock_loss
from processes import Process, as_flags, column
from relays import assert_forwards
from served import PROMPTS, TOKENIZER, Server, assert_greedy, stock_model, write_prompts

from atoll.cli.verbs import VERBS

pytestmark = pytest.mark.smoke

QUESTION = {"role": "user", "content": "Give a sum."}
TEXTS = [f"{number} and {number} make {2 * number}." for number in range(8)]
STEPS = 6


@pytest.fixture(scope="module")
def atoll(tmp_path_factory):
    """Runs the command in a process of its own, and returns what it prints with --json."""

    def atoll(*arguments, **options):
        started = Process([*arguments, "--json", *as_flags(options)], tmp_path_factory.mktemp(arguments[0]) / "log")
        try:
            return json.loads(started.wait().output)
        finally:
            started.process.kill()

    return atoll


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "sums.jsonl"
    chats = [{"messages": [QUESTION, {"role": "assistant", "content": text}]} for text in TEXTS]
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return path


@pytest.fixture(scope="module")
def run(atoll, model, data, tmp_path_factory):
    """The folder of a finished training run."""
    out = tmp_path_factory.mktemp("runs") / "sums"
    atoll("train", model=model, data=data, steps=STEPS, batch=len(TEXTS), lr=0.01, dtype="float32", out=out)
    return out


def stock_mean_loss(folder):
    """The loss over the completions and their end tokens, by transformers alone."""
    prompt = TOKENIZER.encode(TOKENIZER.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False))
    completions = [[*TOKENIZER.encode(text), TOKENIZER.eos_token_id] for text in TEXTS]
    samples = [(prompt + ids, [False] * len(prompt) + [True] * len(ids)) for ids in completions]
    return stock_loss(stock_model(folder), samples).item() / sum(map(len, completions))


def test_every_verb_has_a_test():
    assert [verb for verb in VERBS if f"test_{verb}" not in globals()] == []


def test_train(run, model):
    losses = column(run)
    assert len(losses) == STEPS
    assert losses[0] == pytest.approx(stock_mean_loss(model), rel=1e-4)
    assert stock_mean_loss(run / "model") < losses[-1] < losses[0]


def test_rl(atoll, model, tmp_path):
    (tmp_path / "reward.py").write_text("def varied(completion, row):\n    return sum(map(ord, completion)) % 7\n")
    files = {"model": model, "data": write_prompts(tmp_path / "prompts.jsonl"), "out": tmp_path / "run"}
    options = {"steps": 2, "batch": 2, "group_size": 4, "max_tokens": 8, "dtype": "float32"}
    atoll("rl", reward=f"{tmp_path / 'reward.py'}:varied", **files, **options)
    assert [0 < reward < 6 for reward in column(tmp_path / "run", "reward")] == [True, True]
    assert min(column(tmp_path / "run", "grad_norm")) > 0
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_data(atoll, model, data):
    result = atoll("data", model=model, data=data)
    assert result["rows"] == len(TEXTS)


def test_eval(atoll, model, data):
    result = atoll("eval", model=model, data=data, dtype="float32")
    assert result["loss"] == pytest.approx(stock_mean_loss(model), rel=1e-4)


def test_export(atoll, run, tmp_path):
    atoll("export", run, out=tmp_path / "model")
    assert_same_weights(tmp_path, run)


def test_serve(run, tmp_path):
    server = Server(tmp_path / "log", model=run / "model")
    try:
        server.ready().assert_matches(stock_model(run / "model"))
    finally:
        server.end()


def test_generate(atoll, model, tmp_path):
    prompts = write_prompts(tmp_path / "prompts.jsonl")
    result = atoll("generate", model=model, prompts=prompts, max_tokens=8, dtype="float32", threads=2)
    for prompt, output in zip(PROMPTS, result["outputs"], strict=True):
        assert_greedy(stock_model(model), prompt, output["token_ids"])


def test_relay(tmp_path):
    relay = Process(["relay", "--json", "--listen", "127.0.0.1:0"], tmp_path / "log").wait_for("Relaying")
    try:
        assert_forwards(json.loads(relay.output)["address"])
    finally:
        relay.process.terminate()
    relay.wait()


def test_doctor(atoll, run):
    assert atoll("doctor", run)["state"] == "finished"


def test_probe(atoll, tmp_path):
    result = atoll("probe", out=tmp_path)
    (island,) = result["islands"]
    assert result["ok"]
    assert island["hardware"]["compute"]["error"] is None
    assert island["hardware"]["disk"]["path"] == str(tmp_path)


def test_plan(atoll):
    plans = atoll("plan", model="tiny", hardware="h100", devices=8)["plans"]
    step_seconds = [plan["step_seconds"] for plan in plans]
    assert step_seconds == sorted(step_seconds)
    assert step_seconds[0] > 0
    assert "train" in plans[0]["command"]


def test_report(atoll, run, tmp_path):
    atoll("report", run, out=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<svg" in page
    assert "goodput" in page
