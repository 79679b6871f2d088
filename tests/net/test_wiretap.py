"""Each verb between two real processes, through a proxy that records all bytes and then changes one."""

import json
import re
import shlex
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import probe_cues
import pytest
from families import save_model
from faults import hide_model_path, hold_at
from namespaces import slow_link
from processes import Process, as_flags, column, events, free_address, lines, on_host, until
from proxy import Proxy
from results import assert_matches
from rollouts import REWARDS, groups_of, hold_commit, write_rows
from served import PROMPTS, TOKENIZER, Server, stock_model
from wiretap import NAME, PRIVATE_TEXT, TOKEN, assert_unreadable

import atoll

pytestmark = pytest.mark.slow
KEYS = {"ATOLL_TOKEN": TOKEN, "ATOLL_API_KEY": "a key for the clients"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def recipe(model, tmp_path):
    rows = [{"prompt": f"{PRIVATE_TEXT} {n}", "completion": "abc" * n, "bonus": n} for n in range(1, 13)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    return {"model": model, "data": data, "steps": 5, "batch": 4, "dtype": "float32", "threads": 1}


@pytest.fixture
def start(tmp_path):
    started = []

    def start(verb, *prepare, environment=None, **options):
        environment = {"ATOLL_TOKEN": TOKEN} if environment is None else environment
        log = tmp_path / f"log{len(started)}"
        # With a cache of its own, a joiner has to be sent everything.
        environment = environment | {"ATOLL_CACHE": str(tmp_path / f"cache{len(started)}")}
        if verb == "serve":
            started.append(Server(log, prepare, environment, **options))
        else:
            started.append(Process([verb, *as_flags({"threads": 1} | options)], log, prepare, environment))
        return started[-1]

    yield start
    for one in started:
        one.process.kill()
        one.process.join()


@pytest.fixture
def proxy():
    """`proxy.target` is where the first machine is to listen."""
    target = free_address()
    with closing(Proxy(target, records=True)) as proxy:
        proxy.target = target
        yield proxy


def test_train(start, proxy, recipe, model, tmp_path):
    recipe |= {"sync": "exact"}
    hold = hold_at(3, tmp_path / "go")
    first = start("train", hold, hide_model_path, listen=proxy.target, min_islands=2, out=tmp_path / "first", **recipe)
    first.wait_for("Listening")
    joiner = start("train", hold, join=proxy.address, name=NAME, out=tmp_path / "joiner")
    until(lambda: len(lines(tmp_path / "first")) == 2)
    proxy.flip_a_bit(min_bytes=5000)
    (tmp_path / "go").touch()
    first.wait()
    joiner.wait()
    assert proxy.flipped.is_set() and events(tmp_path / "first", "interrupted")
    assert_unreadable(proxy.recordings, model, TOKENIZER.encode(PRIVATE_TEXT))
    atoll.train(**recipe, out=tmp_path / "alone")
    assert_matches(tmp_path / "first", tmp_path / "alone")


def test_a_joiner_fetches_a_file_again_if_a_bit_of_it_flips(start, proxy, recipe, tmp_path):
    first = start("train", hide_model_path, listen=proxy.target, min_islands=2, out=tmp_path / "first", **recipe)
    first.wait_for("Listening")
    proxy.flip_a_bit(min_bytes=15_000)
    joiner = start("train", join=proxy.address, out=tmp_path / "joiner").wait()
    first.wait()
    assert "damaged or altered" in joiner.errors and set(column(tmp_path / "first", "islands")) == {2}


def test_serve(start, proxy, model):
    server = start("serve", model=model, listen=proxy.target, layout="tp=2", remote_ranks=1, environment=KEYS)
    server.http.headers["authorization"] = f"Bearer {KEYS['ATOLL_API_KEY']}"
    server.wait_for("Waiting for")
    joiner = start("serve", join=proxy.address)
    server.ready().assert_matches(stock_model(model))
    proxy.flip_a_bit(min_bytes=5000)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.http.post, "/v1/completions", json={"prompt": "z" * 100, "max_tokens": 4})
        joiner.wait_for("Calling again")
    until(lambda: server.errors.count("is ready") == 2 and server.metric("replicas") == 1)
    server.assert_matches(stock_model(model))
    assert_unreadable(proxy.recordings, model, TOKENIZER.encode(PROMPTS[0]))


def test_rl(start, proxy, recipe, model, tmp_path):
    (tmp_path / "reward.py").write_text(REWARDS)
    recipe |= {"reward": f"{tmp_path / 'reward.py'}:varied", "group_size": 4, "max_tokens": 12, "staleness": 0}
    run = tmp_path / "run"
    hold = partial(hold_commit, 2, tmp_path / "go")
    trainer = start("rl", hold, listen=proxy.target, min_islands=2, out=run, **recipe).wait_for("Listening")
    start("rl", join=proxy.address, name=NAME)
    until((tmp_path / "go.held").exists)
    proxy.flip_a_bit(min_bytes=5000)
    (tmp_path / "go").touch()
    trainer.wait()
    assert proxy.flipped.is_set() and events(run, "lost")
    assert [group["step"] for group in groups_of(run)] == [step for step in range(1, 6) for _ in range(4)]
    assert_unreadable(proxy.recordings, model, TOKENIZER.encode(PRIVATE_TEXT))


def test_probe(start, proxy):
    first = start("probe", probe_cues.be_brief, listen=proxy.target, json=True).wait_for("Listening")
    proxy.flip_a_bit(min_bytes=15_000)
    joiner = start("probe", probe_cues.be_brief, probe_cues.answer_no_calls, join=proxy.address, name=NAME)
    result = json.loads(first.wait().output)
    joiner.wait()
    assert proxy.flipped.is_set() and NAME in {island["name"] for island in result["islands"]}
    assert "damaged or altered" in json.dumps(result["tests"])
    assert_unreadable(proxy.recordings)


@pytest.mark.netns
def test_the_printed_join_command_works_as_it_is_and_its_token_stays_private(start, recipe, tmp_path):
    with slow_link(None) as network:
        options = recipe | {"listen": "0.0.0.0:7700", "min_islands": 2, "out": tmp_path / "first"}
        first = start("train", on_host(network, 0), environment={}, **options).wait_for("Waiting for")
        assignment, program, verb, flag, address = shlex.split(re.search("ATOLL_TOKEN=.*", first.errors)[0])
        token = assignment.partition("=")[2]
        assert (program, flag, address) == ("atoll", "--join", f"{network.addresses[0]}:7700")
        stranger = start(verb, on_host(network, 0), environment={}, join="127.0.0.1:7700")
        assert "needs a token" in stranger.wait(2).errors
        start(verb, on_host(network, 1), environment={"ATOLL_TOKEN": token}, join=address).wait()
        first.wait()
    kept = Path(re.search(r"kept in (\S+)\.", first.errors)[1])
    holders = [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
    assert set(holders) == {kept, first.log.with_suffix(".err")} and stat.S_IMODE(kept.stat().st_mode) == 0o600
