"""The comparison of a pool, replicas and one machine, in `plan` and in `data`."""

import json
import shlex
from itertools import product
from pathlib import Path

import pytest
from families import save_model

import atoll
from atoll.cli import run
from atoll.cli.config import parse
from atoll.codecs.activations import payload_bytes
from atoll.planning.cost.pool import pipeline_s

HOME = Path(__file__).parents[2] / "examples/hardware/home.toml"
PROBE = Path(__file__).parent / "stored/probe.json"
TRACE = "time_s,prompt_tokens,output_tokens\n0,500,100\n5,700,200\n"


@pytest.fixture
def machines(write):
    def machines(network="20 Mbit/s", card="rtx3060", count=2, devices=1, more=""):
        text = f'card = "{card}"\ncount = {count}\ndevices = {devices}\nnetwork = "{network}"\nlatency = "25 ms"\n'
        return write("machines.toml", f'[[machines]]\n{text}host_memory = "8GB"\ndisk = "0.5 GB/s"\n{more}')

    return machines


@pytest.fixture
def job(llamas):
    return {"model": llamas["8b"], "steps": 10, "batch": 16, "seq_len": 1024, "lora": 16}


def options(result):
    return {option["kind"]: option for option in result["comparison"]["options"]}


def train_configs(command):
    lines = [shlex.split(line, comments=True) for line in command.splitlines() if not line.startswith("export")]
    return [parse(atoll.TrainConfig, "train", words[2:]) for words in lines]


def test_the_pipeline_formula_matches_a_walk_through_the_items():
    for num_items, round_trip_s, max_in_flight in product(range(1, 12), (1.0, 2.5, 9.0), (1, 2, 4)):
        starts = [0.0]
        for item in range(1, num_items):
            has_room_at = starts[item - max_in_flight] + round_trip_s if item >= max_in_flight else 0.0
            starts.append(max(starts[-1] + 1.0, has_room_at))
        assert pipeline_s(num_items, 1.0, round_trip_s, max_in_flight) == pytest.approx(starts[-1] + round_trip_s)


def test_a_pool_wins_where_the_model_fits_on_no_machine(job, machines):
    result = atoll.plan(**job, hardware=machines("100 Mbit/s"))
    pool, replicas, alone = (options(result)[kind] for kind in ("pool", "replicas", "one_machine"))
    assert result["comparison"]["fastest"] == "pool"
    assert (pool["offloads"], replicas["offloads"], alone["offloads"]) == (False, True, True)
    assert [block for stage in pool["stages"] for block in range(*stage["blocks"])] == list(range(32))
    assert all(stage["bytes"] < 12e9 for stage in pool["stages"])
    assert sum(pool["parts"].values()) == pytest.approx(pool["seconds"])
    first, other = train_configs(pool["command"])
    assert (first.pool, first.listen, first.min_islands, other.join) == (True, "0.0.0.0:7700", 2, "FIRST:7700")
    assert not any(config.pool for option in (replicas, alone) for config in train_configs(option["command"]))


def test_with_a_relay_the_commands_meet_there(job, machines):
    result = atoll.plan(**job, hardware=machines("100 Mbit/s"), relay="relay.example:7800")
    for kind in ("pool", "replicas"):
        first, other = train_configs(options(result)[kind]["command"])
        assert (first.join, other.join) == (None, "relay")
        assert first.relay == other.relay == "relay.example:7800"


def test_a_pool_loses_where_the_model_fits(job, machines):
    assert atoll.plan(**job, hardware=machines("1 Gbit/s", "rtx4090"))["comparison"]["fastest"] == "replicas"
    slow = machines("1 Mbit/s", "rtx4090")
    assert atoll.plan(**job, hardware=slow, sync="exact")["comparison"]["fastest"] == "one_machine"


def test_the_format_narrows_with_the_link_and_no_step_beats_the_link(job, machines):
    rates = ("10 Gbit/s", "100 Mbit/s", "1 Mbit/s")
    pools = [options(atoll.plan(**job, hardware=machines(rate)))["pool"] for rate in rates]
    assert [pool["codec"] for pool in pools] == ["fp32", "int8", "int4"]
    exact = options(atoll.plan(**job, hardware=machines("1 Mbit/s"), pool=True, pool_codec="fp32"))["pool"]
    assert train_configs(exact["command"])[0].pool_codec == "fp32"
    for pool in (pools[-1], exact):
        # Each direction carries a step's activations once and their gradients once, at 75% of the line's rate.
        link_s = 2 * payload_bytes(pool["codec"], 16 * 1024, 4096) / (0.75 * 1e6 / 8)
        assert link_s <= pool["seconds"] < 1.5 * link_s


def test_mixed_machines_get_uneven_stages_and_a_command_each(job, machines):
    hardware = machines("1 Gbit/s", count=1, more='[[machines]]\ncard = "rtx4090"\ndevices = 2\n')
    pool = options(atoll.plan(**job, hardware=hardware))["pool"]
    sizes = {stage["holders"][0]: len(range(*stage["blocks"])) for stage in pool["stages"]}
    assert sizes["rtx4090"] > 3 * sizes["rtx3060"]
    first, other = train_configs(pool["command"])
    assert (first.min_islands, first.islands, other.islands) == (3, 1, 2)


def test_machines_beyond_the_stages_pay_for_summing_gradients(job, machines):
    result = atoll.plan(**job, hardware=machines(card="rtx4090", count=4), pool=True, pool_stages=2)
    pool = options(result)["pool"]
    assert [len(stage["holders"]) for stage in pool["stages"]] == [2, 2]
    assert pool["parts"]["sync"] > 0
    assert train_configs(pool["command"])[0].pool_stages == 2
    assert "--pool" not in result["plans"][0]["command"]


def test_where_no_layout_fits_the_ways_that_offload_are_compared_on_request(llamas, capsys, tmp_path):
    flags = ["plan", "--model", str(llamas["8b"]), "--hardware", str(HOME), "--steps", "10"]
    assert run(flags) == 2
    assert "add --pool" in capsys.readouterr().err
    assert run([*flags, "--pool", "--timeline", str(tmp_path / "plan.svg")]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("No layout fits", "These are estimates", "--pool --listen 0.0.0.0:7700"))
    assert not (tmp_path / "plan.svg").exists()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hardware": "h100"}, "needs two machines"),
        ({"hardware": "h100", "devices": 128}, "up to 64 devices"),
        ({"hardware": "h100", "layout": "fsdp=16"}, "--layout"),
    ],
)
def test_a_plan_without_a_comparison_says_why_if_a_pool_was_asked_for(job, changes, reason):
    assert atoll.plan(**job, **changes)["comparison"] is None
    with pytest.raises(atoll.UserError, match=reason):
        atoll.plan(**job, **changes, pool=True)


def test_a_layout_that_beats_all_three_is_pointed_out(llamas):
    result = atoll.plan(model=llamas["8b"], hardware="h100", devices=16, top=1)
    assert result["plans"][0]["step_seconds"] < result["comparison"]["options"][0]["seconds"]
    assert any("faster than a pool" in note for note in result["notes"])


def test_serving_pays_the_round_trip_for_each_token(llamas, machines, write, capsys):
    job = {"model": llamas["8b"], "requests": write("trace.csv", TRACE)}
    result = atoll.plan(**job, hardware=machines())
    pool, alone = options(result)["pool"], options(result)["one_machine"]
    assert (result["comparison"]["fastest"], pool["offloads"], alone["offloads"]) == ("pool", False, True)
    # Two hops of 25 ms, and 15 GB of weights at no more than the card's 360 GB/s.
    assert 0.05 + 15 / 360 < pool["tpot_seconds"] < 0.12
    assert pool["seconds"] == pytest.approx(pool["ttft_seconds"] + 149 * pool["tpot_seconds"])
    assert "--pool --listen 0.0.0.0:8000" in pool["command"]
    assert "--memory 12000MB" in alone["command"]

    roomy = machines(card="rtx4090")
    assert (
        run(["plan", "--model", str(job["model"]), "--requests", str(job["requests"]), "--hardware", str(roomy)]) == 0
    )
    assert "one machine is replicas" in capsys.readouterr().out


def test_data_compares_the_machines_of_a_hardware_file(tmp_path, write, capsys):
    save_model(tmp_path / "model")
    rows = write("rows.jsonl", "".join(json.dumps({"text": f"row {index} " * 5}) + "\n" for index in range(40)))
    hardware = write("cpus.toml", f"probe = {json.dumps(str(PROBE))}\ncount = 2\n")
    flags = ["data", "--model", str(tmp_path / "model"), "--data", str(rows)]
    assert run([*flags, "--hardware", str(hardware), "--json"]) == 0
    found = options(json.loads(capsys.readouterr().out))
    assert all(option["seconds"] > 0 for option in found.values())
    assert str(rows) in found["pool"]["command"]
    assert run([*flags, "--hardware", str(hardware), "--dedup", "exact"]) == 0
    assert "--data YOUR_CLEANED_DATA" in capsys.readouterr().out.split("For a pool:")[1]
    assert run([*flags, "--hardware", "rtx3060"]) == 0
    assert "not possible: it needs two machines" in capsys.readouterr().out
    assert run([*flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["comparison"] is None
