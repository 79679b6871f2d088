"""Pools in real processes, with machines that come, die and freeze on cue."""

import json
import re
import signal

import psutil
import pytest
from processes import Process, as_flags, free_address, until
from safetensors import safe_open
from served import PROMPTS, save_adapter, stock_model, write_prompts
from served_pool import fails_on_long_steps, holds, slow_stage

TOKEN = {"ATOLL_TOKEN": "the workers' secret"}
SAMPLED = {"prompt": PROMPTS[2:5], "max_tokens": 30, "temperature": 1, "seed": 1}


@pytest.fixture
def model(family):
    return family(num_hidden_layers=6)


@pytest.fixture
def pool(serve, model):
    """A server and its joiners, which hold these percentages of the model."""

    def join(server, percent, cues=(), environment=None, **options):
        number = len(re.findall("Joiner .* has", server.errors)) + 1
        joiner = serve([holds(percent), *cues], TOKEN | (environment or {}), join=server.address, **options)
        server.wait_for(f"Joiner {number} ")
        return joiner

    def pool(own, *others, cues=(), **options):
        options = {"model": model, "pool": True, "pool_codec": "fp32"} | options
        server = serve([holds(own), *cues], TOKEN | {"ATOLL_API_KEY": "key"}, **options).wait_for("Waiting for")
        server.http.headers["authorization"] = "Bearer key"
        return server, *(join(server, percent, cues) for percent in others)

    pool.join = join
    return pool


def texts_of(server, **fields):
    return [choice["text"] for choice in server.complete(**fields)["choices"]]


def streamed_texts(server, *events):
    """Each of the events happens after ten more chunks, while all completions are under way."""
    texts = [""] * len(SAMPLED["prompt"])
    pending = list(events)
    chunks = server.client("key").completions.create(model="m", stream=True, extra_body={"ignore_eos": True}, **SAMPLED)
    for count, chunk in enumerate(chunks, start=1):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        if pending and count % 10 == 0:
            pending.pop(0)()
    assert not pending
    return texts


def wait_for_pipelines(server, count):
    until(lambda: server.errors.count("A pipeline of") >= count)


def test_the_server_waits_until_the_machines_hold_the_model_and_sends_each_only_its_blocks(pool, model, tmp_path):
    adapted = save_adapter(tmp_path / "a", model)
    (server,) = pool(45, adapters=f"a={tmp_path / 'a'}", batch_tokens=100)

    def join(cache):
        # With an empty cache, the native kernels would be compiled again.
        return pool.join(server, 40, environment={"ATOLL_CACHE": str(tmp_path / cache)}, kernels="torch")

    first = join("cache1")
    server.wait_for("the 2 machines present lack room for")
    refusal = server.http.post("/v1/completions", json={"prompt": "a"})
    assert refusal.status_code == server.http.get("/health").status_code == 503
    assert "Waiting for machines to --join" in refusal.text

    second = join("cache2")
    server.ready().assert_matches(stock_model(model))
    server.assert_matches(adapted, model="a")
    held = []
    for cache in ("cache1", "cache2"):
        names = set()
        for path in (tmp_path / cache).rglob("*.safetensors"):
            with safe_open(path, "pt") as file:
                names.update(file.keys())
        assert not any("embed" in name or "lm_head" in name for name in names)
        held += {int(name.split(".")[2]) for name in names if ".layers." in name}
    assert sorted(held) == [2, 3, 4, 5]
    server.signal(signal.SIGTERM)
    for process in (server, first, second):
        process.wait(0)


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {}), ("mixtral", {"kernels": "torch"})],
    ids=str,
)
def test_other_families_give_the_stock_models_probabilities(pool, family, name, options):
    server, _ = pool(95, 95, model=family(name), **options)
    server.wait_for("A pipeline of 2 stages").ready().assert_matches(stock_model(family(name)), PROMPTS[2:5])


def test_quantized_weights_reach_a_joiner_as_they_are(pool, serve, family):
    options = {"model": family(hidden_size=64, intermediate_size=64), "quantize": "int4", "calibrate": "none"}
    server, _ = pool(95, 95, **options)
    assert texts_of(server.ready(), **SAMPLED) == texts_of(serve(**options).ready(), **SAMPLED)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_survivors_split_again_or_wait_and_requests_go_on_with_the_same_tokens(pool, number):
    server, first, second = pool(65, 65, 65, cues=[slow_stage(0.005)], failure_timeout=2, speculate=0)
    server.wait_for("A pipeline of 3 stages")
    wanted = texts_of(server, **SAMPLED)

    def lose_one():
        ready = server.errors.count("A pipeline of")
        first.signal(number)
        wait_for_pipelines(server, ready + 1)

    def lose_another_and_replace_it():
        second.signal(number)
        until(lambda: server.http.get("/health").status_code == 503)
        pool.join(server, 65)

    assert streamed_texts(server, lose_one) == wanted
    assert streamed_texts(server, lose_another_and_replace_it) == wanted
    assert server.metric("lost_replicas_total") == 2


def test_a_failed_forward_pass_restarts_the_pipeline_and_fails_only_a_request_that_always_does(pool):
    server, _ = pool(65, 65, cues=[fails_on_long_steps(30)])
    reply = server.ready().http.post("/v1/completions", json={"prompt": PROMPTS[-1]})
    assert reply.status_code >= 500 and "out of memory" in reply.text
    assert server.complete("a", max_tokens=3)["usage"]["completion_tokens"] == 3


def test_a_joiner_takes_part_of_the_model_and_enough_of_them_form_a_replica(pool, model):
    server, _ = pool(65, 65, cues=[slow_stage(0.005)])
    wanted = texts_of(server.ready(), **SAMPLED)
    joiners = []

    def add_joiner():
        joiners.append(pool.join(server, 65, [slow_stage(0.005)], model=model if joiners else None))

    assert streamed_texts(server, add_joiner) == wanted
    server.wait_for("A pipeline of 3 stages")
    assert streamed_texts(server, add_joiner) == wanted
    until(lambda: server.metric("replicas") == 2)
    server.assert_matches(stock_model(model))
    assert server.metric("lost_replicas_total") == 0
    assert sum("stage 1 of 2" in joiner.errors for joiner in joiners) == 1
    assert "Downloading" not in joiners[1].errors
    assert streamed_texts(server, lambda: joiners[1].signal(signal.SIGKILL)) == wanted


@pytest.mark.parametrize("drafter", ["lookup", "the model itself"])
def test_drafts_in_flight_change_no_token(pool, serve, model, drafter):
    draft_model = None if drafter == "lookup" else model
    server, _ = pool(65, 65, cues=[slow_stage(0.01)], draft_model=draft_model, cache_tokens=400)
    alone = serve(model=model).ready()
    server.ready()
    for fields in (
        {"prompt": PROMPTS[0], "max_tokens": 150},
        {"prompt": PROMPTS[3:5], "max_tokens": 41, "temperature": 0.1, "seed": 3},
        {"prompt": PROMPTS[0] + texts_of(alone, prompt=PROMPTS[0], max_tokens=40)[0], "max_tokens": 20},
    ):
        assert texts_of(server, **fields) == texts_of(alone, **fields)
    assert server.metric("lookahead_passes_total") > 0
    assert 0 < server.metric("kept_guesses_total") <= server.metric("guessed_tokens_total")
    server.client("key").completions.create(model="m", prompt=PROMPTS[0], max_tokens=300, stream=True).close()
    server.until_idle()


def test_a_narrower_codec_moves_the_probabilities_more(pool, serve, model):
    def logprobs(server):
        choice = server.ready().complete(PROMPTS[-1], max_tokens=1, logprobs=0, echo=True)["choices"][0]
        return choice["logprobs"]["token_logprobs"][1:-1]

    exact = logprobs(serve(model=model))
    errors = {}
    for codec in ("auto", "bf16", "int4"):
        coded = logprobs(pool(65, 65, pool_codec=codec)[0])
        errors[codec] = sum(abs(a - b) for a, b in zip(exact, coded, strict=True)) / len(exact)
    assert errors["auto"] < 1e-5 < errors["bf16"] < errors["int4"] < 0.2


def test_generate_waits_for_a_lost_machines_replacement(generate, serve, model, tmp_path):
    address = free_address()
    options = {"model": model, "prompts": write_prompts(tmp_path / "p.jsonl"), "max_tokens": 24, "ignore_eos": True}
    options |= {"dtype": "float32", "threads": 1, "max_running": 1, "out": tmp_path / "out.jsonl", "json": True}
    flags = as_flags(options | {"pool": True, "listen": address})
    first = Process(["generate", *flags], tmp_path / "generate", [holds(65)], TOKEN)
    try:
        joiner = serve([holds(65), slow_stage(0.02)], TOKEN, join=address)
        until(lambda: options["out"].exists() and options["out"].read_text())
        joiner.signal(signal.SIGKILL)
        until(lambda: first.errors.count("Waiting for machines") == 2)
        serve([holds(65)], TOKEN, join=address).wait(0)
        assert json.loads(first.wait(0).output)["outputs"] == generate(model=model)["outputs"]
    finally:
        first.process.kill()


def test_two_real_memory_ceilings_hold_a_model_that_neither_does(serve, family):
    model = family(hidden_size=1024, intermediate_size=4096, num_hidden_layers=6)
    options = {"model": model, "pool": True, "context": 256, "batch_tokens": 64}
    probe = serve(**options, memory="100MB").wait_for("Waiting for machines")
    needed_mb = int(re.search(r"take (\d+) MB", probe.errors)[1])
    ceiling_mb = psutil.Process(probe.process.pid).memory_info().rss // 10**6 + 215 + needed_mb * 2 // 3
    server = serve(**options, memory=f"{ceiling_mb}MB").wait_for("Waiting for machines")
    joiner = serve(join=server.address, memory=f"{ceiling_mb}MB")
    server.wait_for("A pipeline of 2 stages").ready().assert_matches(stock_model(model), PROMPTS[3:5])
    for process in (server, joiner):
        assert "above --memory" not in process.errors and "read from disk" not in process.errors


def test_mistakes_are_refused_with_their_fix(pool, serve, family):
    server = pool(65)[0]
    mistakes = {
        "Leave out --layout": serve((), TOKEN, join=server.address, layout="tp=2"),
        "--pool is the server's to set": serve((), TOKEN, join=server.address, pool=True),
        "--pool does not work with --layout": serve(pool=True, layout="dp=2"),
        "--pool-codec has no meaning without --pool": serve(pool_codec="int8"),
        "This model cannot take --pool": serve(pool=True, model=family("mamba")),
    }
    for text, process in mistakes.items():
        assert text in process.wait(2).errors
