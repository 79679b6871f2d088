"""`atoll plan` and `--layout auto`, through the command."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from families import save_model
from processes import Process, as_flags, column, free_address

import atoll
from atoll.cli import run
from atoll.cli.config import parse
from atoll.config.layout import Degrees
from atoll.planning.auto import resolve_training_layout
from atoll.training.executors.sharded.flags import check_options

PROBE = Path(__file__).parent / "stored" / "probe.json"
MIXED = '[[machines]]\ncard = "h100"\n{}\n[[machines]]\ncard = "a100"\n{}\n'


def best(**options):
    return atoll.plan(**options)["plans"][0]


def train_configs(command):
    """As `train` reads each line."""
    starts = (shlex.split(line, comments=True) for line in command.splitlines() if not line.startswith("export"))
    return [parse(atoll.TrainConfig, "train", words[words.index("train") + 1 :]) for words in starts]


@pytest.mark.slow
def test_a_large_plan_needs_only_a_config_and_neither_torch_nor_transformers(llamas, tmp_path):
    flags = as_flags({"model": llamas["405b"], "hardware": "h100", "devices": 16384, "timeline": tmp_path / "a.svg"})
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "atoll", "plan", *flags, "--json"], capture_output=True, text=True
    )
    assert not re.search(r"\| +(torch|transformers)$", done.stderr, re.MULTILINE)
    plans = json.loads(done.stdout)["plans"]
    assert len(plans) == 8 and plans == sorted(plans, key=lambda plan: plan["step_seconds"])
    for plan in plans:
        (config,) = train_configs(plan["command"])
        assert check_options(config) == Degrees.parse(plan["layout"]) and check_options(config).size == 16384
        assert plan["memory_bytes"] <= 80e9 and sum(plan["seconds"].values()) == pytest.approx(plan["step_seconds"])
        assert 6 * 405e9 * plan["tokens_per_second"] < 16384 * 989e12
        assert plan["days"] * 86400 * plan["goodput"] * plan["tokens_per_second"] == pytest.approx(
            20 * 405.85e9, rel=1e-3
        )
        assert plan["cost"] == pytest.approx(plan["days"] * 24 * 16384 * 2.5)
    assert "restarting" in {text.text for text in ElementTree.parse(tmp_path / "a.svg").iter()}


def test_a_given_layout_is_priced_and_recomputes_only_if_it_must(llamas):
    job = {"model": llamas["8b"], "hardware": "a100", "layout": "fsdp=8", "batch": 8}
    short, again, long = (
        best(**job, seq_len=2048),
        best(**job, seq_len=2048, recompute="all"),
        best(**job, seq_len=32768),
    )
    assert [plan["islands"][0]["options"]["recompute"] for plan in (short, again, long)] == ["none", "all", "all"]
    assert 1.2 < again["step_seconds"] / short["step_seconds"] < 4 / 3 and again["memory_bytes"] < short["memory_bytes"]
    assert best(**job | {"layout": "tp=8", "devices": 32})["layout"] == "dp=4,tp=8"
    assert not best(**job | {"layout": "dp=8"})["fits"]


def test_mixed_devices_get_uneven_stages_or_uneven_rows(llamas, write):
    job = {"model": llamas["8b"], "hardware": write("mixed.toml", MIXED.format("", "")), "batch": 4096}
    piped = best(**job, layout="fsdp=8,pp=2", pipeline="1f1b")
    fast, slow = map(int, piped["islands"][0]["options"]["stages"].split(","))
    assert 2 * slow < fast and fast + slow == 32
    apart = write("sites.toml", MIXED.format('site = "here"', 'site = "there"'))
    fleet = best(**job | {"hardware": apart})
    fast, slow = (island["rows"] for island in fleet["islands"])
    assert 2 * slow < fast and fast + slow == 4096 and "weight changes" in fleet["sync"]
    first, joiner = train_configs(fleet["command"])
    assert first.min_islands == 2 and joiner.join and check_options(joiner).size == 8


@pytest.mark.slow
def test_machines_that_would_slow_the_run_are_left_out(llamas):
    plan = best(model=llamas["8b"], hardware=Path(__file__).parents[2] / "examples/hardware/two_sites.toml", batch=256)
    assert plan["devices"] == 16 and plan["cost"] == pytest.approx(plan["days"] * 24 * 16 * 1.5)


def test_a_fleets_commands_ask_for_what_was_priced(llamas):
    job = {"model": llamas["8b"], "hardware": "h100", "devices": 16, "islands": 2}
    _, joiner = train_configs(best(**job, zero=2, micro_tokens=2048)["command"])
    assert (joiner.zero, joiner.micro_tokens) == (2, 2048)

    job |= {"devices": 4, "islands": 4, "lora": 16, "batch": 8, "compile": "never"}
    federated = best(**job, sync="fedavg", tokens=1e9)
    (config,) = train_configs(federated["command"])
    assert config.steps * 20 * 4 * 8 * 2048 == pytest.approx(1e9, rel=0.01)
    assert best(**job, sync="fedavg", steps=config.steps)["days"] == federated["days"]
    sweep = best(**job, steps=9, sweep="lr=1,2")
    single = best(**job, steps=9, sync="exact")
    # A sweep's checkpoints are larger, so its goodput differs.
    assert sweep["days"] * sweep["goodput"] == pytest.approx(2 * single["days"] * single["goodput"])


@pytest.mark.parametrize(
    "options",
    [{"sweep": "lr=1e-5,2e-5"}, {"sweep": "lr=1e-6,2e-6", "optimizer": "zo"}, {"sync": "fedavg", "islands": 2}],
    ids=str,
)
def test_auto_shards_sweeps_and_federated_sites(options, llamas):
    config = atoll.TrainConfig(model=str(llamas["8b"]), layout="auto", hardware="h200", steps=4, **options)
    assert check_options(resolve_training_layout(config)).size * config.islands == 8


@pytest.mark.slow
def test_auto_imports_nothing_from_the_working_folder(llamas, tmp_path, monkeypatch):
    (tmp_path / "atoll.py").write_text("raise SystemExit(1)\n")
    monkeypatch.chdir(tmp_path)
    config = atoll.TrainConfig(model=str(llamas["8b"]), layout="auto", hardware="h200", steps=4)
    assert check_options(resolve_training_layout(config)).size == 8


def test_an_awkward_number_of_devices_gets_a_hint(llamas):
    assert "with --devices 32," in atoll.plan(model=llamas["8b"], hardware="h100", devices=37)["notes"][-1]


def test_spot_instances_favour_islands(llamas, write):
    events = [f"0,add,{n}" for n in range(4)]
    events += [
        f"{(hour + end) * 3600_000},{kind},{hour % 4}"
        for hour in range(1, 9)
        for end, kind in ((0, "remove"), (0.5, "add"))
    ]
    job = {"model": llamas["8b"], "hardware": "h100", "devices": 32, "batch": 16384, "top": 30}
    plans = atoll.plan(**job, faults=write("spot.csv", "\n".join(events)))["plans"]
    assert plans[0]["islands"][0]["count"] == 4 and 0.8 < plans[0]["goodput"] < 0.9
    assert all(plan["goodput"] < 0.53 for plan in plans if not plan["sync"])


def test_more_requests_need_more_workers(llamas, write, capsys, tmp_path):
    def trace(per_second):
        rows = (f"{index / per_second},{500 + index % 7 * 300},20\n" for index in range(1500))
        return write("trace.csv", "seconds,prompt_tokens,output_tokens\n" + "".join(rows))

    job = {"model": llamas["8b"], "hardware": "a100", "layout": "tp=1", "ttft": 0.5}
    assert best(**job, requests=trace(1))["workers"] == 1
    enough = best(**job, requests=trace(40))
    assert enough["workers"] > 40 * 1400 * 14e9 / 312e12 and enough["attainment"] >= 0.9
    assert best(**job | {"layout": f"dp={enough['workers'] - 2}"}, requests=trace(40))["attainment"] < 0.9
    large = {"model": llamas["70b"], "hardware": "h100", "requests": trace(1), "timeline": tmp_path / "a.svg"}
    assert run(["plan", *as_flags(large)]) == 0
    assert "atoll serve --model" in (words := capsys.readouterr().out) and "--layout" in words


def test_users_text_stays_text(llamas, write, tmp_path):
    (folder := tmp_path / "a; rm $x").mkdir()
    (folder / "config.json").write_text((llamas["8b"] / "config.json").read_text())
    hardware = write("a.toml", 'card = "h100"\ncount = 2\nname = "<script>&"')
    plan = best(model=folder, hardware=hardware, islands=2, timeline=tmp_path / "a.svg")
    assert train_configs(plan["command"])[0].model == str(folder)
    assert "<script>&" in {text.text for text in ElementTree.parse(tmp_path / "a.svg").iter()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"hardware": "rtx4090", "devices": 2},
            r"needs [\d.]+ GB of memory on a device that has 24 GB, and is .* short",
        ),
        ({"hardware": "h1000"}, "nor one of the presets"),
        ({"layout": "pp=64"}, "only 32 blocks"),
        ({"layout": "ep=8"}, "no experts"),
        ({"layout": "tp=8", "devices": 12}, "has 8 processes"),
        ({"layout": "tp=8", "zero": 1}, "--zero has no meaning"),
        ({"overlap": "ladder"}, "needs --ladder"),
        ({"cp_states": "gather"}, "no linear attention"),
        ({"devices": 10**9}, "--devices cannot be"),
        ({"sync": "diloco"}, "Say how many with --islands"),
        ({"sync_every": 3}, "--sync-every needs"),
        ({"islands": 3}, "cannot be divided into 3"),
        ({"ttft": 1}, "no meaning without --requests"),
        ({"faults": "missing.csv"}, "is not a file"),
        ({"timeline": "missing/a.svg"}, "Cannot write"),
        ({"model": None}, "Give --model"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_reason(options, message, llamas, capsys):
    assert run(["plan", *as_flags({"model": llamas["8b"], "hardware": "h100"} | options)]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    (folder / "text.txt").write_text(" ".join(map(str, range(3000))))
    job = {"model": save_model(folder / "model", num_hidden_layers=4), "data": folder / "text.txt", "seq_len": 64}
    job |= {"steps": 3, "batch": 8, "dtype": "float32"}
    Process(["train", *as_flags(job | {"out": folder / "run"})], folder / "log").wait()
    return job, column(folder / "run")


@pytest.mark.slow
def test_the_commands_of_the_plans_run(alone, write, tmp_path):
    job, losses = alone
    hardware = write("four.toml", f"probe = {json.dumps(str(PROBE))}\ndevices = 4")
    plans = atoll.plan(**job, hardware=hardware, top=20)["plans"]
    for index, plan in enumerate(plans[:: len(plans) // 3]):
        Process([*shlex.split(plan["command"])[1:], "--out", tmp_path / str(index)], tmp_path / f"log{index}").wait()
        assert column(tmp_path / str(index)) == pytest.approx(losses, rel=1e-4), plan["command"]


@pytest.mark.slow
def test_auto_measures_this_machine_and_trains(alone, tmp_path):
    job, losses = alone
    done = Process(["train", *as_flags(job | {"layout": "auto", "out": tmp_path / "run"})], tmp_path / "log").wait()
    assert "--layout auto: " in done.errors and "auto" not in re.findall(
        r"layout = .*", (tmp_path / "run" / "config.toml").read_text()
    )
    assert column(tmp_path / "run") == pytest.approx(losses, rel=1e-4)


@pytest.mark.slow
def test_auto_under_torchrun(alone, tmp_path):
    job, losses = alone
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    flags = as_flags(job | {"layout": "auto", "hardware": PROBE, "pipeline": "1f1b", "out": tmp_path / "run"})
    port = f"--master-port={free_address().split(':')[1]}"
    done = subprocess.run(
        [*torchrun, port, "-m", "atoll", "train", *flags], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and "--layout auto: --layout pp=2" in done.stderr, done.stderr
    assert column(tmp_path / "run") == pytest.approx(losses, rel=1e-4)


@pytest.mark.slow
def test_auto_divides_a_served_model_only_if_it_must(alone, llamas, write, tmp_path):
    from atoll.planning.hardware.machines import CARDS
    from atoll.planning.read_model import read_shape
    from atoll.planning.serving import best_layout

    machine, config = CARDS["h100"].machine("h100", "auto"), atoll.ServeConfig()
    small, large = (best_layout(read_shape(str(llamas[name]), False), machine, 8, config) for name in ("8b", "70b"))
    assert small == Degrees(dp=8) and large.size == 8 and large.dp <= 4

    options = {
        "model": alone[0]["model"],
        "prompts": write("prompts.txt", "one\ntwo\n"),
        "max_tokens": 4,
        "temperature": 0,
        "json": True,
    }
    plain, auto = (
        Process(["generate", *as_flags(options | more)], tmp_path / f"log{len(more)}").wait()
        for more in ({}, {"layout": "auto", "hardware": PROBE})
    )
    assert (
        "--layout auto: " in auto.errors and json.loads(auto.output)["outputs"] == json.loads(plain.output)["outputs"]
    )
