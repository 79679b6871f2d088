"""Replicas and ranks in real processes, with deaths on cue."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from namespaces import slow_link
from processes import on_host, until
from served import PROMPTS, save_adapter, slow_passes, stock_model

import atoll
from atoll.config.layout import Degrees


@pytest.fixture
def crew(serve):
    """A server whose other ranks are joiners, and those."""

    def crew(count, prepare=(), **options):
        server = serve(prepare, remote_ranks=count, **options).wait_for("Waiting for")
        joiners = [serve(join=server.address, kernels=options.get("kernels")) for _ in range(count)]
        return server.ready(), joiners

    return crew


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        ("llama", "tp=2", {"overlap": "none"}),
        ("llama", "tp=3", {"overlap": "halves"}),
        ("llama", "tp=2,pp=2", {"overlap": "tiles"}),
        ("llama", "pp=2", {"speculate": 2, "cache_tokens": 256}),
        ("qwen3", "tp=2,pp=2", {"overlap": "halves"}),
        ("granite", "tp=2,pp=2", {"kernels": "torch"}),
        ("gemma2", "tp=2", {"overlap": "tiles"}),
        ("gpt2", "tp=3,pp=2", {}),
        ("phi3", "tp=2", {}),
        ("mixtral", "tp=2", {}),
        ("llama", "cp=2", {}),
        ("gemma2", "cp=2", {"kernels": "torch", "speculate": 2}),
        ("mixtral", "ep=2", {}),
        ("qwen3_moe", "ep=3", {"kernels": "torch"}),
    ],
    ids=str,
)
def test_every_layout_gives_the_stock_models_probabilities(crew, family, name, layout, options):
    server, joiners = crew(
        Degrees.parse(layout).size - 1, model=family(name), layout=layout, batch_tokens=100, **options
    )
    server.assert_matches(stock_model(family(name)))
    server.until_idle()
    server.signal(signal.SIGTERM)
    for process in (server, *joiners):
        process.wait(0)


def test_a_ladder_model_in_one_process_and_with_its_own_overlap(crew, serve, family, tmp_path):
    options = {"data": "builtin:train", "steps": 1, "batch": 1, "seq_len": 16}
    atoll.train(model=family(num_hidden_layers=4), ladder=3, **options, out=tmp_path / "run")
    reference, model = stock_model(tmp_path / "run/model"), tmp_path / "run"
    serve(model=model).ready().assert_matches(reference)
    for options in ({}, {"kernels": "torch"}, {"overlap": "halves"}):
        crew(3, model=model, layout="tp=2,pp=2", **options)[0].assert_matches(reference)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_an_adapter_is_cut_as_the_weights_are(crew, family, tmp_path, name):
    adapted = save_adapter(tmp_path / "a", family(name), fan_in_fan_out=name == "gpt2")
    server, _ = crew(3, model=family(name), layout="tp=2,pp=2", adapters=f"a={tmp_path / 'a'}")
    server.assert_matches(adapted, model="a")


def test_local_workers_start_by_themselves_come_back_and_end_with_the_server(serve, family):
    server = serve(layout="dp=2,tp=2").ready()
    server.assert_matches(stock_model(family()))
    workers = psutil.Process(server.process.pid).children(recursive=True)
    assert len(workers) == 3
    next(worker for worker in workers if worker.ppid() != server.process.pid).kill()
    until(lambda: server.metric("lost_replicas_total") == 1 and server.metric("replicas") == 2)
    server.assert_matches(stock_model(family()))
    workers = psutil.Process(server.process.pid).children(recursive=True)
    server.signal(signal.SIGKILL)

    def is_gone(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(lambda: all(map(is_gone, workers)), timeout_s=10)
    serve(listen=server.address).ready().complete("a")


def test_prefill_workers_hand_their_cache_over(generate, family):
    result = generate(layout="dp=2", prefill_workers=1, threads=1, prefix_cache=False, temperature=0.7)
    assert result["outputs"] == generate(temperature=0.7)["outputs"]
    assert result["computed_tokens"] == sum(map(len, PROMPTS)) + 23 * len(PROMPTS)


def test_a_joiner_that_prefills_frees_both_sides_and_may_die(serve, family):
    server = serve(cache_tokens=512, joiners=True).ready()
    joiner = serve(join=server.address, prefill_workers=1)
    until(lambda: server.metric("replicas") == 2)
    server.assert_matches(stock_model(family()), PROMPTS * 3)
    assert server.metric("handed_over_bytes_total")
    server.client().completions.create(model="m", prompt=PROMPTS * 9, max_tokens=300, stream=True).close()
    server.until_idle()
    joiner.signal(signal.SIGKILL)
    server.assert_matches(stock_model(family()))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_answers_go_on_elsewhere_without_a_repeat_when_their_replica_is_lost(serve, number):
    server = serve(failure_timeout=2, joiners=True).ready()
    fields = {"prompt": PROMPTS[3:], "max_tokens": 100, "temperature": 1, "seed": 1}
    wanted = [choice["text"] for choice in server.complete(**fields)["choices"]]
    joiner = serve([slow_passes(0.05)], join=server.address)
    until(lambda: server.metric("replicas") == 2)
    texts, ended = [""] * 4, 0
    for chunk in server.client().completions.create(model="m", stream=True, extra_body={"ignore_eos": True}, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        if ended is not None and (ended := ended + bool(chunk.choices[0].finish_reason)) >= 2 and all(texts):
            joiner.signal(number)
            ended = None
    assert texts == wanted and server.metric("lost_replicas_total") == 1


@pytest.mark.parametrize(("layout", "number"), [("tp=3", signal.SIGKILL), ("pp=2", signal.SIGSTOP)])
def test_a_lost_rank_is_an_error_and_bad_health_until_another_joins(crew, serve, family, layout, number):
    server, joiners = crew(int(layout[-1]) - 1, [slow_passes(0.01)], layout=layout, failure_timeout=2)
    stream = server.client().completions.create(
        model="m", prompt="a", max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    joiners[0].signal(number)
    with pytest.raises(openai.APIError, match="Lost the joiner at"):
        list(stream)
    assert (
        server.http.get("/health").status_code
        == server.http.post("/v1/completions", json={"prompt": "a"}).status_code
        == 503
    )
    spare = serve(join=server.address)
    until(lambda: server.http.get("/health").status_code == 200)
    server.assert_matches(stock_model(family()))
    spare.signal(signal.SIGKILL)
    until(lambda: server.http.get("/health").status_code == 503)


def test_joiners_that_do_not_belong_are_refused(serve, family):
    token = {"ATOLL_TOKEN": "the workers' secret"}
    server = serve(environment=token | {"ATOLL_API_KEY": "key"}, joiners=True).ready()
    assert "needs a token" in serve(join=server.address).wait(2).errors
    assert "differs from the server's" in serve((), token, join=server.address, model=family("qwen2")).wait(2).errors
    assert "--quantize is int8 here" in serve((), token, join=server.address, quantize="int8").wait(2).errors


@pytest.mark.netns
def test_a_rank_behind_a_slow_link_is_sent_the_model(serve, family, tmp_path):
    with slow_link(20) as network:
        address, token = f"{network.addresses[0]}:8000", {"ATOLL_TOKEN": "the workers' secret"}
        secrets = token | {"ATOLL_API_KEY": "secret"}
        server = serve([on_host(network, 0)], secrets, listen=address, layout="tp=2", remote_ranks=1)
        serve([on_host(network, 1)], token | {"ATOLL_CACHE": str(tmp_path / "empty")}, join=address)
        server.ready()
        with ThreadPoolExecutor(1, initializer=on_host(network, 1)) as elsewhere:
            server.http.headers["authorization"] = "Bearer secret"
            elsewhere.submit(server.assert_matches, stock_model(family())).result()
    assert list((tmp_path / "empty/served").glob("*/model.safetensors"))
