"""`atoll probe` in real processes, with faults on cue and on real slow links."""

import json
import signal
from pathlib import Path

import probe_cues as cues
import pytest
from namespaces import slow_link
from processes import Process, as_flags, column, free_address, lines, on_host, until

from atoll.cli import run
from atoll.cli.config import parse
from atoll.config.probe import ProbeConfig
from atoll.config.train import TrainConfig
from atoll.net.messages import FileData
from atoll.net.transport.channel import PeerLeft
from atoll.net.transport.handshake import dial
from atoll.probe import protocol

ROOT = Path(__file__).parents[2]
PORT = 7600
TOKEN = "a secret for tests"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*prepare, verb="probe", token=TOKEN, **options):
        arguments = [verb, "--json", *as_flags({"threads": 1, **options})]
        log = tmp_path / f"log{len(started)}"
        started.append(Process(arguments, log, [cues.be_brief, *prepare], {"ATOLL_TOKEN": token}))
        return started[-1]

    yield start
    for one in started:
        one.process.kill()
        one.process.join()


@pytest.fixture
def fleet(start):
    """Starts islands named i0, i1 and so on. `faults` maps an island's index to its cue."""

    def fleet(count, faults=None, network=None, **options):
        address = f"{network.addresses[0]}:{PORT}" if network else free_address()

        def one(index, **role):
            prepare = [on_host(network, index)] if network else []
            return start(*prepare, *filter(None, [(faults or {}).get(index)]), name=f"i{index}", **role)

        return [one(0, listen=address, min_islands=count, **options), *(one(i, join=address) for i in range(1, count))]

    return fleet


def result_of(islands):
    first, *others = (json.loads(island.wait().output) for island in islands)
    assert all(other == first for other in others)
    return first


def blamed(result):
    """What is slow depends on what else this machine is doing."""
    return {(each["kind"], each["island"]) for each in result["findings"] if not each["kind"].startswith("slow")}


def links_of(result):
    return {(link["source"], link["target"]): link for link in result["links"]}


def advice_on(result, topic):
    return [each for each in result["recommendations"] if each["topic"] == topic]


def test_one_machine_is_tested_and_nothing_is_left(start, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    result = result_of([start(out=folder / "runs/new", model="tiny")])
    (hardware,) = (island["hardware"] for island in result["islands"])
    assert result["ok"] and not result["links"] and not result["findings"]
    assert hardware["compute"]["error"] is None and hardware["disk"]["path"] == str(folder)
    assert "The model fits" in advice_on(result, "model")[0]["reason"]
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_local_islands_are_reported_in_words(tmp_path, capsys):
    assert run(["probe", "--islands", "2", "--out", str(tmp_path)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[:2] for row in rows if row[-1:] == ["open"]] == [["island-0", "island-1"], ["island-1", "island-0"]]


def test_faults_that_an_island_survives_are_each_named(fleet):
    faults = {1: cues.flip_a_bit, 2: cues.multiply_wrongly, 3: cues.fill_the_disk, 4: cues.multiply_wrongly_later}
    result = result_of(fleet(7, {**faults, 5: cues.multiply_slowly}))
    assert blamed(result) == {("bad_machine", "i1"), ("bad_numbers", "i2"), ("bad_disk", "i3"), ("bad_numbers", "i4")}
    assert ("slow_compute", "i5") in {(each["kind"], each["island"]) for each in result["findings"]}
    assert {"i1", "i2", "i3", "i4"} <= {each["islands"][0] for each in advice_on(result, "leave_out")}
    assert not result["ok"] and links_of(result)["i6", "i0"]["bytes_per_s"]


def test_two_machines_cannot_tell_which_of_them_is_bad(fleet):
    result = result_of(fleet(2, {1: cues.flip_a_bit}))
    assert blamed(result) == {("inconclusive", None)} and "not those sent" in result["findings"][0]["evidence"]


@pytest.mark.timing
def test_islands_that_die_freeze_or_hang_are_named_and_the_rest_are_measured(fleet):
    die, freeze = map(cues.signal_while_sending, (signal.SIGKILL, signal.SIGSTOP))
    # Round one pairs each with a sound island, so the waits overlap.
    islands = fleet(6, {1: freeze, 3: cues.hang_with_a_heartbeat, 5: die}, timeout=2)
    result = result_of(islands[::2])
    assert blamed(result) == {("hang", "i1"), ("hang", "i3"), ("crash", "i5")}
    assert links_of(result)["i0", "i4"]["bytes_per_s"]
    islands[1].signal(signal.SIGCONT)
    assert all("no result" in islands[index].wait(1).errors for index in (1, 3))


@pytest.mark.parametrize(("number", "how"), [(signal.SIGKILL, "went away"), (signal.SIGSTOP, "was silent for 2 s")])
def test_a_joiner_names_the_first_island_if_that_is_lost(fleet, number, how):
    joiner = fleet(2, {0: cues.signal_while_sending(number)}, timeout=2)[1].wait(1)
    assert "The first island, at 127.0.0.1" in joiner.errors and how in joiner.errors and not joiner.output


def test_callers_that_do_not_belong_leave_the_probe_undisturbed(start, tmp_path):
    address = free_address()
    first = start(listen=address, min_islands=3, name="a")
    start(join=address, name="b").wait_for("Joined").signal(signal.SIGKILL)
    first.wait_for("b went away")
    assert "another token" in start(join=address, token="another secret for tests").wait(2).errors
    assert "already has an island named 'a'" in start(join=address, name="a").wait(2).errors
    for join, reason in (join_as("\x1b[2J", "h:1"), "printable"), (join_as("c", "nowhere"), "not an address"):
        with pytest.raises(PeerLeft, match=reason):
            protocol.request(dial(address, TOKEN, protocol.PROBING), join, 10)
    (connection := dial(address, TOKEN, protocol.PROBING)).send(FileData(b"\xc1", False))
    with pytest.raises(ConnectionError):
        connection.receive(10)
    assert (
        "is `atoll probe`, not `atoll train`" in start(verb="train", join=address, out=tmp_path / "run").wait(2).errors
    )
    result = result_of([first, start(join=address, name="b"), start(join=address, name="c")])
    assert not blamed(result) and "\x1b" not in first.errors
    assert len(result["links"]) == 6 and all(link["reachable"] and link["bytes_per_s"] for link in result["links"])


def join_as(name, address):
    return protocol.Join("0", name, False, "0", 1, address)


def test_probing_a_run_says_so_and_the_run_goes_on(start, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    address, out = free_address(), tmp_path / "run"
    training = start(verb="train", model="tiny", data=data, steps=10**6, compile="never", listen=address, out=out)
    until(lambda: lines(out))
    assert "is `atoll train`, not `atoll probe`" in start(join=address).wait(2).errors
    steps = len(lines(out))
    until(lambda: len(lines(out)) > steps)
    assert set(column(out, "islands")) == {1} and "it runs `atoll probe`" in training.errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--listen", "127.0.0.1:0", "--join", "127.0.0.1:1"], "not both"),
        (["--join", "nowhere"], "Write HOST:PORT"),
        (["--min-islands", "2"], "Add --listen"),
        (["--advertise", "host"], "without --join"),
        (["--out", __file__], "not a folder"),
        (["--timeout", "0"], "--timeout cannot be"),
        (["--model", str(ROOT / "docs")], "config.json"),
    ],
)
def test_a_mistake_is_explained(arguments, message, capsys):
    assert run(["probe", "--json", *arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_a_training_file_means_the_same_to_the_probe():
    config = parse(ProbeConfig, "probe", [str(ROOT / "examples/two_machines.toml"), "--no-all-pairs"])
    assert (config.listen, config.min_islands, config.lora, config.all_pairs) == ("0.0.0.0:7700", 2, 16, False)
    assert ProbeConfig().as_training() == TrainConfig()


@pytest.mark.timing
@pytest.mark.netns
def test_a_slow_uplink_is_named_and_measured_in_its_direction(fleet):
    with slow_link(None, hosts=3) as network:
        network.set_rate(20, hosts=[2])
        result = result_of(fleet(3, network=network))
    assert ("slow_link", "i2", None) in {(each["kind"], each["island"], each["peer"]) for each in result["findings"]}
    for other in ("i0", "i1"):
        sent, received = (links_of(result)[pair]["bytes_per_s"] for pair in (("i2", other), (other, "i2")))
        # The shaper sets the upper bound. A busy machine can only lower the rate.
        assert sent < 1.15 * 20e6 / 8 and sent < received


@pytest.mark.netns
def test_the_round_trip_includes_the_cable(fleet):
    with slow_link(50, round_trip_s=0.01) as network:
        result = result_of(fleet(2, network=network))
    assert [link["round_trip_s"] >= 0.01 for link in result["links"]] == [True, True]


@pytest.mark.netns
def test_machines_that_accept_nothing_are_measured_and_reported(fleet):
    with slow_link(None, hosts=3) as network:
        for host, port in enumerate(["sport", "dport", "dport"]):
            network.ip(host, f"rule add pref 10 ipproto tcp {port} {PORT} lookup main")
            network.ip(host, "rule add pref 20 ipproto tcp blackhole")
        result = result_of(fleet(3, network=network, timeout=4))
    links = links_of(result)
    assert result["ok"] and blamed(result) == {("unreachable", "i1"), ("unreachable", "i2")}
    assert {pair for pair in links if links[pair]["reachable"]} == {("i1", "i0"), ("i2", "i0")}
    assert {pair for pair in links if not links[pair]["bytes_per_s"]} == {("i1", "i2"), ("i2", "i1")}
    assert "through a third island" in result["findings"][-1]["evidence"]
    assert [each["flags"] for each in advice_on(result, "advertise")] == [
        f"--advertise {host}:PORT" for host in network.addresses[1:]
    ]
