"""Every verb in one process, on imitations of macOS and Windows. None of this has run on the real systems."""

import json
import shutil
import signal

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import assert_same_weights, save_model
from platforms.machine import ImitatedMachine, import_all_modules, run_as_atoll
from processes import column, events, lines, until
from relays import assert_forwards
from served import PROMPTS, assert_greedy, stock_model, write_prompts

import atoll
from atoll.cli.verbs import VERBS

pytestmark = pytest.mark.slow

TEXTS = [f"{number} + {number} = {2 * number}, répété 二回 🙂" for number in range(8)]
RECIPE = {"batch": 4, "lr": 0.01, "warmup": 0, "schedule": "constant", "dtype": "float32"}
STEPS = 6
only_windows = pytest.mark.parametrize("machine", ["win32"], indirect=True)


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    started = {system: ImitatedMachine(system, tmp_path_factory.mktemp(system)) for system in ("darwin", "win32")}
    yield started
    for machine in started.values():
        machine.end()


@pytest.fixture(params=["darwin", "win32"])
def machine(machines, request):
    return machines[request.param]


@pytest.fixture
def folder(machine, request):
    """Windows' rules for files hold in it."""
    path = machine.folder / request.node.originalname
    path.mkdir()
    return path


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "sums.jsonl"
    data.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS))
    return {"model": save_model(tmp_path_factory.mktemp("model")), "data": data}


@pytest.fixture(scope="module")
def linux_losses(inputs, tmp_path_factory):
    return column(atoll.train(**inputs, **RECIPE, steps=STEPS, out=tmp_path_factory.mktemp("linux")).out)


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture
def run(machine, inputs, runs):
    """A run that was resumed, and has pruned the checkpoint that it resumed from."""
    out = machine.folder / "répété"
    if machine.system not in runs:
        for steps in (STEPS // 2, STEPS):
            machine.run("train", **inputs, **RECIPE, steps=steps, checkpoint_every=1, keep_checkpoints=1, out=out)
    return runs.setdefault(machine.system, out)


def leftovers(folder):
    return [*folder.rglob(".partial-*"), *folder.rglob("*.atoll-lock")]


def test_every_verb_has_a_test():
    assert [verb for verb in VERBS if f"test_{verb}" not in globals()] == []


def test_the_imitation_refuses_what_the_system_would(machine, folder):
    (folder / "file").write_text("é")
    (folder / "sub").mkdir()
    (folder / "sub/open").touch()
    attempts = {
        "import os; os.sched_getaffinity(0)": "AttributeError",
        "open('/proc/stat')": "FileNotFoundError",
        "import fcntl": "ModuleNotFoundError",
        "import signal; signal.SIGHUP": "AttributeError",
        f"import os; os.close(os.open('{folder}', os.O_RDONLY))": "PermissionError",
        f"import os; os.symlink('file', '{folder}/link')": "OSError",
        f"open('{folder}/a:b', 'w').close()": "OSError",
        f"import os\nwith open('{folder}/sub/open'): os.rename('{folder}/sub', '{folder}/new')": "PermissionError",
        f"result = open('{folder}/file').read() != 'é' or None": True,
        f"import os, numpy; held = numpy.memmap('{folder}/file'); os.remove('{folder}/file')": "PermissionError",
    }
    expected = list(attempts.values())
    if machine.system == "darwin":
        expected[2:] = [None] * len(expected[2:])
    assert [machine.call(run_as_atoll, source) for source in attempts] == expected


def test_all_modules_import(machine):
    assert "atoll.net.collectives.multipath.relay" in machine.call(import_all_modules)


def test_train(run, linux_losses):
    assert column(run) == pytest.approx(linux_losses, rel=1e-5)
    assert [event["step"] for event in events(run, "resumed")] == [STEPS // 2]
    assert events(run, "warning") == []
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{STEPS:08d}"]
    assert b"\r" not in (run / "metrics.jsonl").read_bytes() + (run / "config.toml").read_bytes()
    assert leftovers(run) == []


def test_training_offloaded_to_disk(machine, folder, inputs, linux_losses):
    machine.run("train", **inputs, **RECIPE, steps=3, memory="100GB", is_offloaded=True, out=folder)
    assert "disk" in events(folder, "loaded")[0]["message"]
    assert column(folder) == pytest.approx(linux_losses[:3], rel=1e-4)


@only_windows
def test_a_run_resumes_from_its_store(machine, folder, inputs, linux_losses):
    options = inputs | RECIPE | {"store": folder / "store", "checkpoint_every": 1, "keep_checkpoints": 1}
    machine.run("train", **options, steps=3, out=folder / "lost")
    machine.run("train", **options, steps=STEPS, out=folder / "new")
    assert [event["step"] for event in events(folder / "new", "resumed")] == [3]
    assert column(folder / "new") == pytest.approx(linux_losses, rel=1e-5)
    assert "Cannot" not in (folder / "lost/events.jsonl").read_text() + (folder / "new/events.jsonl").read_text()


@only_windows
def test_lora_is_merged_without_symbolic_links(machine, folder, inputs):
    model = shutil.copytree(inputs["model"], folder / "model")
    machine.run("train", **inputs | {"model": model}, **RECIPE, steps=2, lora=2, out=folder / "run")
    losses = [
        machine.run("eval", model=each, data=inputs["data"], dtype="float32")["loss"]
        for each in (folder / "run/adapter", folder / "run/model", model)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert losses[1] < losses[2]
    # The run still mapped the base model, so its hard link stayed. The next command that writes there removes it.
    machine.run("export", folder / "run", out=folder / "exported")
    machine.run("report", folder / "run")
    assert leftovers(folder) == []


@only_windows
def test_a_running_run_is_locked_and_ctrl_c_saves_it(machine, folder, inputs):
    machine.start("train", **inputs, **RECIPE, steps=10**6, out=folder)
    until(lambda: lines(folder) or "atoll:" in machine.errors)
    assert (folder / ".atoll-lock").exists()
    assert json.loads((folder / "timings/owner.json").read_text())["island"] == "island-0"
    machine.process.signal(signal.SIGINT)
    machine.wait(130)
    assert (folder / f"checkpoints/step-{lines(folder)[-1]['step']:08d}").exists()
    assert leftovers(folder) == []


def test_locks_exclude_others_and_leave_files_readable(machine, folder):
    (folder / "file").write_text("kept")
    source = f"""
from pathlib import Path
from atoll.core.locks import is_locked, locked_file, locked_folder
folder = Path("{folder}")
result = []
with (folder / "file").open("a") as file, locked_file(file), locked_folder(folder):
    result += [is_locked(folder), is_locked(folder / "file"), (folder / "file").read_text()]
    try:
        with locked_folder(folder):
            pass
    except BlockingIOError:
        result.append(is_locked(folder))
result += [is_locked(folder), is_locked(folder / "file")]
"""
    assert machine.call(run_as_atoll, source) == [True, True, "kept", True, False, False]
    assert [path.name for path in folder.iterdir()] == ["file"]


def test_rl(machine, folder, inputs):
    (folder / "reward.py").write_text("def varied(completion, row):\n    return sum(map(ord, completion)) % 7\n")
    files = {"model": inputs["model"], "data": write_prompts(folder / "prompts.jsonl"), "out": folder / "run"}
    options = {"steps": 2, "batch": 2, "group_size": 4, "max_tokens": 8, "dtype": "float32"}
    machine.run("rl", reward=f"{folder / 'reward.py'}:varied", **files, **options)
    assert [0 < reward < 6 for reward in column(folder / "run", "reward")] == [True, True]
    assert (folder / "run/model/model.safetensors").exists()


@only_windows
def test_equal_mathematics_is_recognized_without_an_alarm_signal(machine):
    source = "from atoll.reinforcement.function_process import same_math; result = same_math('2x', 'x+x')"
    assert machine.call(run_as_atoll, source) is True


def test_data(machine, folder, inputs):
    pq.write_table(pa.table({"text": TEXTS}), folder / "sums.parquet")
    assert machine.run("data", model=inputs["model"], data=folder / "sums.parquet")["rows"] == len(TEXTS)


def test_eval(machine, inputs, run, linux_losses):
    assert machine.run("eval", model=run / "model", data=inputs["data"], dtype="float32")["loss"] < linux_losses[-1]


def test_export(machine, folder, run):
    machine.run("export", run, out=folder / "model")
    assert_same_weights(folder, run)


def test_serve(machine, folder, inputs):
    machine.start("serve", model=inputs["model"], listen="127.0.0.1:0", dtype="float32")
    try:
        until(lambda: "Serving " in machine.errors or "atoll:" in machine.errors)
        schema = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"const": "二回"}}}
        request = {"messages": [{"role": "user", "content": "Again?"}], "response_format": schema}
        reply = httpx.post(
            f"{json.loads(machine.output)['url']}/chat/completions", json=request, trust_env=False, timeout=100
        )
    finally:
        machine.process.signal(signal.SIGINT)
        machine.wait()
    assert json.loads(reply.json()["choices"][0]["message"]["content"]) == "二回"


@only_windows
def test_a_generated_api_key_is_kept_only_in_the_users_profile(machine, tmp_path):
    source = """
import os
from unittest.mock import patch
from atoll.net.transport.token import generated_secret
with patch.dict(os.environ, ATOLL_CACHE="{}"):
    result = generated_secret("scope", 0) == generated_secret("scope", 0)
"""
    assert machine.call(run_as_atoll, source.format(machine.folder / "cache")) is True
    assert machine.call(run_as_atoll, source.format(tmp_path)) is False


def test_generate(machine, folder, inputs):
    options = {"prompts": write_prompts(folder / "prompts.jsonl"), "max_tokens": 8, "dtype": "float32", "threads": 2}
    result = machine.run("generate", model=inputs["model"], out=folder / "out.jsonl", **options)
    assert ("which Windows lacks" in machine.errors) == (machine.system == "win32")
    for prompt, output in zip(PROMPTS, result["outputs"], strict=True):
        assert_greedy(stock_model(inputs["model"]), prompt, output["token_ids"])
    assert [line["text"] for line in lines(folder, "text", "out.jsonl")] == [each["text"] for each in result["outputs"]]
    assert leftovers(folder) == []


def test_relay(machine):
    machine.start("relay", listen="127.0.0.1:0")
    try:
        until(lambda: "Relaying" in machine.errors or "atoll:" in machine.errors)
        assert_forwards(json.loads(machine.output)["address"])
    finally:
        machine.process.signal(signal.SIGINT)
        machine.wait()


def test_doctor(machine, run):
    assert machine.run("doctor", run)["state"] == "finished"


def test_probe(machine, folder):
    (island,) = machine.run("probe", out=folder)["islands"]
    assert island["hardware"]["compute"]["error"] is None
    assert island["hardware"]["disk"]["error"] is None


def test_plan(machine):
    assert machine.run("plan", model="tiny", hardware="h100", devices=2)["plans"][0]["step_seconds"] > 0


def test_report(machine, folder, run):
    machine.run("report", run, out=folder / "report.html")
    assert "répété" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("machine", "verb", "options", "message"),
    [
        ("win32", "train", {"islands": 2}, "--islands does not work on Windows"),
        ("win32", "train", {"layout": "fsdp=2"}, "--layout of several processes does not work on Windows"),
        ("win32", "train", {"listen": "127.0.0.1:0"}, "--listen does not work on Windows"),
        ("win32", "rl", {"memory": "2GB"}, "--memory does not work on Windows"),
        ("win32", "rl", {"trainers": 2}, "--trainers does not work on Windows"),
        ("win32", "serve", {"joiners": True}, "--joiners does not work on Windows"),
        ("win32", "serve", {"layout": "tp=2"}, "--layout of several processes does not work on Windows"),
        ("win32", "probe", {"islands": 2}, "--islands does not work on Windows"),
        ("darwin", "train", {"listen": "127.0.0.1:0"}, "--listen does not work on macOS"),
    ],
    indirect=["machine"],
)
def test_what_a_system_cannot_do_is_refused_with_the_reason(machine, verb, options, message):
    refusal = machine.refusal(verb, model="tiny", **options)
    assert message in refusal
    assert ("WSL 2" if machine.system == "win32" else "gloo") in refusal


@only_windows
def test_layout_auto_takes_one_process_where_several_cannot_connect(machine, folder, inputs):
    prompts = write_prompts(folder / "prompts.jsonl", PROMPTS[:1])
    machine.run("generate", model=inputs["model"], prompts=prompts, max_tokens=1, layout="auto", threads=1)
    assert "--layout auto: one process" in machine.errors
