"""Whole commands that meet through a relay, across real NAT, or on a local network. All run in network namespaces."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import probe_cues
import pytest
from families import save_model
from faults import hide_model_path, hold_at
from namespaces import behind_routers, slow_link
from processes import Process, as_flags, column, events, lines, on_host, until
from rendezvous_cues import search_briefly, stay_unannounced
from results import assert_matches, wait
from rollouts import REWARDS, groups_of, write_rows
from served import PROMPTS, TOKENIZER, assert_greedy, ids_of, stock_model
from wiretap import NAME, PRIVATE_TEXT, TOKEN, assert_unreadable, tap_relay

import atoll
from atoll.core.files import cache_dir
from atoll.net.relay import protocol
from atoll.net.transport.token import stretched

with_nat = pytest.mark.netns(nat=True)
OTHER_TOKEN = "the secret of another run"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def recipe(model, tmp_path):
    rows = [{"prompt": f"{PRIVATE_TEXT} {n}", "completion": "abc" * n, "bonus": n} for n in range(1, 13)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    return {"model": model, "data": data, "steps": 6, "batch": 4, "dtype": "float32", "threads": 1}


class Machines:
    """Starts commands on the hosts of a network. Only there may they announce themselves."""

    def __init__(self, network, stack, folder):
        self.network = network
        self.relay = f"{network.addresses[-1]}:7800"
        self._stack = stack
        self._folder = folder
        self._count = 0

    def start(self, host, verb, *cues, token=TOKEN, **options):
        self._count += 1
        # With a cache of its own, a joiner has to be sent everything. Only the compiled kernels are shared.
        cache = self._folder / f"cache{self._count}"
        cache.mkdir()
        (cache / "kernels").symlink_to(cache_dir("kernels"))
        environment = {
            "ATOLL_TOKEN": token,
            "ATOLL_API_KEY": "a key for the clients",
            "ATOLL_ANNOUNCE": "1",
            "ATOLL_CACHE": str(cache),
        }
        own = {} if verb == "relay" else {"threads": 1}
        prepare = [on_host(self.network, host), *cues]
        started = Process([verb, *as_flags(own | options)], self._folder / f"log{self._count}", prepare, environment)
        self._stack.callback(started.process.join)
        self._stack.callback(started.process.kill)
        return started

    def start_relay(self, *cues):
        return self.start(-1, "relay", *cues, token="", listen=self.relay).wait_for("Relaying")

    def python(self, host, program):
        return self.network.command(host, [sys.executable, "-c", program])


@pytest.fixture
def machines(tmp_path):
    with ExitStack() as stack:
        yield lambda network: Machines(stack.enter_context(network), stack, tmp_path)


def forwarded_bytes(tap):
    """Of each connection that the relay has forwarded. All else that it has read must be requests and heartbeats."""
    forwarded = []
    for path in tap.iterdir():
        recording = path.read_bytes()
        assert TOKEN.encode() not in recording and stretched(TOKEN).encode() not in recording
        if not recording:
            continue
        end = 2 + int.from_bytes(recording[:2])
        if isinstance(protocol.decode(recording[2:end]).request, protocol.Register):
            assert protocol.encode(protocol.Heartbeat()).startswith(
                recording[end:].replace(protocol.encode(protocol.Heartbeat()), b"")
            )
        else:
            forwarded.append(recording[end:])
    return forwarded


@with_nat
@pytest.mark.timing
def test_three_homes_train_through_a_relay_that_is_tapped_killed_and_restarted(machines, recipe, model, tmp_path):
    homes = machines(behind_routers([0, 1, 2]))
    relay = homes.start_relay(partial(tap_relay, tmp_path / "tap"))
    recipe |= {"sync": "exact"}
    hold = hold_at(4, tmp_path / "go")
    meet = {"relay": homes.relay}
    first = homes.start(0, "train", hold, hide_model_path, **meet, **recipe, min_islands=3, out=tmp_path / "i0")
    islands = [
        first,
        homes.start(1, "train", hold, **meet, name=NAME, out=tmp_path / "i1"),
        homes.start(2, "train", hold, **meet, out=tmp_path / "i2"),
    ]
    until(lambda: len(lines(tmp_path / "i0")) == 3)
    assert f"atoll train --relay {homes.relay}" in first.errors
    relay.signal(signal.SIGKILL)
    (tmp_path / "go").touch()
    for island in islands:
        island.wait_for("Cannot register at the relay")
    homes.start_relay()
    wait(islands)

    atoll.train(**recipe, out=tmp_path / "alone")
    for folder in (tmp_path / f"i{index}" for index in range(3)):
        assert_matches(folder, tmp_path / "alone")
        assert set(column(folder, "islands")) == {3}, "nobody trains on alone while the relay restarts"
        assert {event["address"] for event in events(folder, "joined")} == {"the relay"}
    assert len(events(tmp_path / "i0", "epoch")) >= 2
    assert "the relay, which may be what failed" in first.errors
    assert_unreadable(forwarded_bytes(tmp_path / "tap"), model, TOKENIZER.encode(PRIVATE_TEXT))


@with_nat
def test_machines_of_one_home_need_the_relay_only_to_meet(machines, recipe, model, tmp_path):
    home = machines(behind_routers([0, 0]))
    relay = home.start_relay(partial(tap_relay, tmp_path / "tap"))
    hold = hold_at(3, tmp_path / "go")
    first = {"listen": "0.0.0.0:7700", "min_islands": 2, "sync": "exact", "out": tmp_path / "i0"}
    islands = [
        home.start(0, "train", hold, hide_model_path, relay=home.relay, **recipe, **first),
        home.start(1, "train", hold, relay=home.relay, out=tmp_path / "i1"),
    ]
    until(lambda: len(lines(tmp_path / "i0")) == 2)
    relay.signal(signal.SIGKILL)
    (tmp_path / "go").touch()
    wait(islands)
    assert column(tmp_path / "i1", "islands") == [2] * recipe["steps"]
    assert events(tmp_path / "i0", "lost") == []
    assert sum(map(len, forwarded_bytes(tmp_path / "tap"))) < (model / "model.safetensors").stat().st_size / 2


@with_nat
def test_a_rollout_worker_falls_back_from_its_join_address_to_the_relay(machines, recipe, tmp_path):
    homes = machines(behind_routers([0, 1]))
    homes.start_relay()
    (tmp_path / "reward.py").write_text(REWARDS)
    recipe |= {"reward": f"{tmp_path / 'reward.py'}:varied", "steps": 2, "group_size": 4, "max_tokens": 8}
    run = tmp_path / "run"
    trainer = homes.start(0, "rl", relay=homes.relay, min_islands=2, out=run, **recipe)
    closed_port = f"{homes.network.addresses[-1]}:7700"
    worker = homes.start(1, "rl", join=closed_port, relay=homes.relay, name=NAME)
    wait([trainer, worker])
    assert [event["island"] for event in events(run, "joined")] == [NAME]
    assert [group["step"] for group in groups_of(run)] == [1] * 4 + [2] * 4


_COMPLETE = """
import json, urllib.request
request = urllib.request.Request(
    "http://127.0.0.1:8000/v1/completions",
    json.dumps({{"prompt": {prompt!r}, "max_tokens": 8, "temperature": 0, "logprobs": 0, "ignore_eos": True}}).encode(),
    {{"content-type": "application/json", "authorization": "Bearer a key for the clients"}},
)
print(urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(request, timeout=100).read().decode())
"""


@with_nat
def test_a_server_is_split_over_a_relay_that_restarts_and_a_neighbor_finds_it_on_the_lan(machines, model):
    homes = machines(behind_routers([0, 1, 0]))
    relay = homes.start_relay()
    options = {"model": model, "dtype": "float32", "listen": "0.0.0.0:8000", "layout": "tp=2", "remote_ranks": 1}
    server = homes.start(0, "serve", relay=homes.relay, **options)
    homes.start(1, "serve", relay=homes.relay)
    server.wait_for("Serving ")
    relay.signal(signal.SIGKILL)
    relay.process.join()
    homes.start_relay()
    homes.start(2, "serve", join="lan")
    until(lambda: server.errors.count("The joiner at the relay is ready") == 2)
    reply = subprocess.run(homes.python(0, _COMPLETE.format(prompt=PROMPTS[0])), check=True, capture_output=True)
    assert_greedy(stock_model(model), PROMPTS[0], ids_of(json.loads(reply.stdout)["choices"][0]))
    server.wait_for(f"The joiner at {homes.network.addresses[2]} is ready")


@with_nat
def test_a_probe_measures_the_links_through_the_relay_and_says_so(machines):
    homes = machines(behind_routers([0, 1]))
    homes.start_relay()
    options = {"relay": homes.relay, "timeout": 3}
    first = homes.start(0, "probe", probe_cues.be_brief, **options, min_islands=2, json=True)
    joiner = homes.start(1, "probe", probe_cues.be_brief, **options)
    result = json.loads(first.wait().output)
    assert [(link["relayed"], link["bytes_per_s"] > 0) for link in result["links"]] == [(True, True)] * 2
    assert "relay" in {advice["topic"] for advice in result["recommendations"]}
    assert "through the relay" in joiner.wait().output


_OVERHEAR = """
import socket, sys
sock = socket.socket(type=socket.SOCK_DGRAM)
sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
sock.bind(("", 5353))
group = socket.inet_aton("224.0.0.251") + socket.inet_aton("{address}")
sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
print(flush=True)
while True:
    sys.stdout.buffer.write(sock.recv(9000))
    sys.stdout.flush()
"""


@pytest.mark.netns
def test_join_lan_finds_the_run_that_its_token_opens_and_announcements_say_nothing(machines, recipe, tmp_path):
    lan = machines(slow_link(None, hosts=3))
    program = _OVERHEAR.format(address=lan.network.addresses[2])
    with subprocess.Popen(lan.python(2, program), stdout=subprocess.PIPE) as overhearing:
        try:
            overhearing.stdout.readline()
            hold = hold_at(3, tmp_path / "never")
            options = recipe | {"listen": "0.0.0.0:7700", "min_islands": 2, "name": NAME, "sync": "exact"}
            other = lan.start(1, "train", token=OTHER_TOKEN, out=tmp_path / "other", **options)
            ours = lan.start(0, "train", hold, out=tmp_path / "ours", **options)
            other.wait_for("Waiting for")
            stranger = lan.start(2, "train", search_briefly, token="the secret of no run at all", join="lan")
            lan.start(2, "train", hold, join="lan", out=tmp_path / "joiner")
            until(lambda: len(lines(tmp_path / "ours")) == 2)
            ours.signal(signal.SIGKILL)  # The next joiner has only the first joiner's announcement to go by.
            lan.start(0, "train", join="lan", out=tmp_path / "late").wait_for("connected from 10.77.0.3")
            assert "no `atoll train` with this token" in stranger.wait(2).errors
        finally:
            overhearing.kill()
        overheard = overhearing.stdout.read()
    assert set(column(tmp_path / "ours", "islands")) == {2}
    assert events(tmp_path / "other", "joined") == events(tmp_path / "other", "refused") == []
    assert b"_atoll" in overheard and b"tag=" in overheard
    private = [TOKEN, stretched(TOKEN), NAME, recipe["model"].name, recipe["data"].name, "train"]
    assert [word for word in private if word.encode() in overheard] == []
    assert not re.search(rb"[\x01-\x3f]" + re.escape(socket.gethostname().encode()) + rb"(\xc0|\x05local)", overheard)


@pytest.mark.netns
def test_join_lan_sees_no_loopback_or_unannounced_listener_and_names_several_with_one_token(machines):
    lan = machines(slow_link(None))
    lan.start(0, "probe", listen="127.0.0.1:7700").wait_for("Waiting for")
    lan.start(0, "probe", stay_unannounced, listen="0.0.0.0:7701").wait_for("Waiting for")
    assert (
        "Found no `atoll probe` on the local network"
        in lan.start(0, "probe", search_briefly, join="lan").wait(2).errors
    )

    for port in (7702, 7703):
        lan.start(0, "probe", listen=f"{lan.network.addresses[0]}:{port}").wait_for("Waiting for")
    errors = lan.start(1, "probe", join="lan").wait(2).errors
    assert "Several runs on the local network have this token: 10.77.0.1:7702, 10.77.0.1:7703" in errors
