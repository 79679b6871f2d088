"""Islands in network namespaces of their own: firewalls, pulled cables, splits and full links."""

import re
import signal
import subprocess

import pytest
from faults import hold_at, signal_at, slow_steps
from namespaces import slow_link
from processes import column, events, lines, on_host, until
from results import assert_matches, wait
from soak import soak

pytestmark = [pytest.mark.netns, pytest.mark.timing]
PORT = 7600


@pytest.fixture
def spread(start, tmp_path):
    """Starts an island on each host of a network, with the folders i0, i1 and so on."""

    def on(network, index, cues=(), **options):
        address = f"{network.addresses[0]}:{PORT}"
        role = {"join": address} if index else {"listen": address}
        prepare = [on_host(network, index), *cues]
        return start(f"i{index}", prepare, {"ATOLL_TOKEN": "a secret for tests"}, name=f"i{index}", **role, **options)

    def spread(network, cues=(), count=None, **options):
        count = count or len(network.names)
        return [on(network, 0, cues, min_islands=count, **options), *(on(network, i, cues) for i in range(1, count))]

    spread.on = on
    return spread


def listening(network, host):
    listing = subprocess.run(network.command(host, ["ss", "-tlnH"]), check=True, capture_output=True, text=True)
    return [row.split()[3] for row in listing.stdout.splitlines()]


def test_one_open_port_is_enough_for_joiners_that_can_accept_nothing(spread, train, tmp_path):
    with slow_link(100, hosts=3) as network:
        for host, port in enumerate(["sport", "dport", "dport"]):
            network.ip(host, f"rule add pref 10 ipproto tcp {port} {PORT} lookup main")
            network.ip(host, "rule add pref 20 ipproto tcp blackhole")
        islands = spread(network, [hold_at(3, tmp_path / "go")], sync="exact")
        until(lambda: len(lines(tmp_path / "i0")) == 2)
        for host, address in enumerate(network.addresses):
            (own,) = (found for found in listening(network, host) if not found.startswith("127.0.0.1:"))
            assert own.startswith(f"{address}:")
        (tmp_path / "go").touch()
        wait(islands)
    assert set(column(tmp_path / "i2", "islands")) == {3}
    assert_matches(tmp_path / "i2", train())


def busiest_ports(network):
    """Those of host 0's connection that has sent the most, which carries the tensors."""
    listing = subprocess.run(network.command(0, ["ss", "-tinH", "dst", network.addresses[1]]), capture_output=True)
    found = re.findall(r":(\d+) +\S+:(\d+)\s.*? bytes_sent:(\d+)", listing.stdout.decode())
    own, theirs, _ = max(found, key=lambda row: int(row[2]))
    return own, theirs


@pytest.mark.slow
def test_steps_go_on_when_the_tensors_connection_backs_off_while_heartbeats_pass(spread, tmp_path):
    """That is where a link that comes and goes can leave TCP. Here the one connection loses every packet."""
    with slow_link(20) as network:
        islands = spread(network, [hold_at(5, tmp_path / "go")], sync="delta", failure_timeout=1.5)
        until(lambda: len(lines(tmp_path / "i0")) >= 2)
        own, theirs = busiest_ports(network)
        network.ip(1, f"rule add ipproto tcp sport {theirs} dport {own} blackhole")
        (tmp_path / "go").touch()
        wait(islands)
    assert "broke" in events(tmp_path / "i0", "interrupted")[0]["message"]
    assert column(tmp_path / "i0", "step") == list(range(1, 9))


def test_a_joiner_advertises_the_address_that_routes_to_the_run(spread, tmp_path):
    with slow_link(None, hosts=3) as network:
        network.ip(1, "link add docker0 index 900 up type bridge")
        network.ip(1, "address add 172.17.0.1/16 dev docker0")
        network.ip(1, "address add 100.64.0.7/32 dev lo")  # Listed before eth0, as a VPN's address may be.
        first = spread.on(network, 0, min_islands=3, sync="exact", steps=2)
        assert "cannot reach 127.0.1.1" in spread.on(network, 2, advertise="127.0.1.1").wait(2).errors
        wait([first, spread.on(network, 1), spread.on(network, 2, advertise="router.invalid:7601")])
    assert events(tmp_path / "i1", "advertised")[0]["address"].startswith(f"{network.addresses[1]}:")
    assert events(tmp_path / "i2", "advertised")[0]["address"] == "router.invalid:7601"


def test_an_unplugged_first_island_is_left_behind_and_taken_back(spread, train, tmp_path):
    options = {"steps": 40, "optimizer": "sgd", "lr": 0.1}
    with slow_link(None, hosts=3) as network:
        cues = [slow_steps(0.1), hold_at(30, tmp_path / "go")]
        islands = spread(network, cues, sync="exact", failure_timeout=1, **options)
        until(lambda: len(lines(tmp_path / "i1")) >= 3)
        network.ip(0, "link set eth0 down")
        until(lambda: 2 in column(tmp_path / "i1", "islands"))
        network.ip(0, "link set eth0 up")
        until(lambda: len(events(tmp_path / "i1", "joined")) >= 3)
        (tmp_path / "go").touch()
        wait(islands)
    assert "frozen or cut off" in events(tmp_path / "i1", "lost")[0]["message"]
    assert lines(tmp_path / "i0")[-1]["islands"] == 3
    alone = train(**options)
    for index in range(3):
        assert_matches(tmp_path / f"i{index}", alone)


@pytest.mark.parametrize("sync", ["exact", "lowrank"])
def test_two_pairs_go_on_apart_and_end_with_one_history(sync, spread, tmp_path):
    runs = [tmp_path / f"i{index}" for index in range(4)]
    with slow_link(None, hosts=4) as network:
        cues = [slow_steps(0.1), hold_at(35, tmp_path / "go")]
        islands = spread(network, cues, sync=sync, steps=60, failure_timeout=1)
        until(lambda: len(lines(runs[0])) >= 3)
        network.split([2, 3])
        until(lambda: all(column(run, "islands").count(2) > 3 for run in runs))
        # Not all need have met before the split.
        met = {run: len(events(run, "joined")) for run in runs}
        network.split([])
        until(lambda: all(len(events(run, "joined")) >= met[run] + 2 for run in runs))
        (tmp_path / "go").touch()
        wait(islands)
    assert column(runs[0], "step") == list(range(1, 61)) and column(runs[0], "islands")[-1] == 4
    for run in runs[1:]:
        assert column(run) == column(runs[0])
        assert (run / "model/model.safetensors").read_bytes() == (runs[0] / "model/model.safetensors").read_bytes()


def test_a_saturated_link_is_not_a_death(spread, tmp_path):
    """Each exchange takes about three times the timeout."""
    with slow_link(None, hosts=3) as network:
        islands = spread(network, [hold_at(1, tmp_path / "go")], sync="exact", steps=2, failure_timeout=1)
        until(lambda: events(tmp_path / "i0", "started"))
        network.set_rate(0.4)
        (tmp_path / "go").touch()
        wait(islands)
    assert column(tmp_path / "i0", "islands") == [3, 3]
    assert not any(events(tmp_path / f"i{index}", "lost") for index in range(3))


def test_a_joiner_on_a_slow_link_catches_up_while_the_run_goes_on(spread, tmp_path):
    run = tmp_path / "i0"
    with slow_link(2) as network:
        first = spread.on(network, 0, [slow_steps(0.1)], steps=10**4, lr=1e-3).wait_for("Starting at step 1")
        joiner = spread.on(network, 1, [slow_steps(0.1)])
        until(lambda: column(run, "islands").count(2) > 5)
        first.process.terminate()
        first.wait(143)
        until(lambda: column(tmp_path / "i1", "islands")[-1] == 1)
        joiner.process.terminate()
        joiner.wait(143)
    (following,), (received,) = (events(tmp_path / "i1", kind) for kind in ("following", "received"))
    assert sum(following["time"] < line["time"] < received["time"] for line in lines(run)) > 5
    assert not events(run, "drift") and events(run, "sync")[0]["choice"]["kind"] == "delta"
    assert column(tmp_path / "i1")[: len(lines(run))] == column(run)


def test_a_joiner_whose_donor_dies_takes_the_state_from_another(spread, train, tmp_path):
    options = {"steps": 60, "optimizer": "sgd", "lr": 0.1}
    with slow_link(None, hosts=3) as network:
        cues = [slow_steps(0.1), hold_at(55, tmp_path / "go")]
        islands = spread(network, cues, count=2, sync="exact", **options)
        until(lambda: lines(tmp_path / "i0"))
        joiner = spread.on(network, 2, [signal_at("second piece", signal.SIGSTOP)])
        until(lambda: joiner.is_stopped)
        donor = int(events(tmp_path / "i2", "following")[0]["island"][1])
        islands.pop(donor).process.kill()
        until(lambda: 1 in column(tmp_path / f"i{1 - donor}", "islands"))
        joiner.signal(signal.SIGCONT)
        (tmp_path / "go").touch()
        wait([*islands, joiner])
    assert [event["island"] for event in events(tmp_path / "i2", "following")][:2] == [f"i{donor}", f"i{1 - donor}"]
    assert_matches(tmp_path / "i2", train(**options))


def test_random_faults_lose_and_double_no_row(recipe, train, tmp_path):
    options = {"optimizer": "sgd", "lr": 0.02, "schedule": "constant", "warmup": 0}
    flags = [word for name, value in {**recipe, **options, "steps": 10**6}.items() for word in (f"--{name}", value)]
    counts, _, run = soak(tmp_path, [*flags, "--sync", "exact", "--checkpoint-every", 25], num_faults=10, seed=1)
    assert len(counts) == 4
    assert_matches(run, train(steps=len(lines(run)), **options))
