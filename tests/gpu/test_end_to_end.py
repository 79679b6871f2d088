"""Every verb and executor on the device, compared with the CPU in float32.

A case runs the `atoll` command in processes of its own, so a hang or a fault of the device ends only that case.
"""

import json
import random
import signal
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import cache

import pytest
import strict
import torch
from engines import ForkedWorkers
from families import final_weights, save_model
from faults import hold_at, note_follower, signal_at
from gpu.nccl_faults import note_launches
from gpu.one_gpu import as_local_island, share_gpu
from preferences import write_preferences
from probe_cues import small_probes
from processes import Process, as_flags, column, events, free_address, lines, until
from quantized import quantized_twins
from rollouts import REWARDS, completions_of, write_rows
from safetensors.torch import load_file
from served import PROMPTS, TOKENIZER, Server, ids_of, save_adapter, stock_log_p, stock_model, write_prompts
from tiers import forced

import atoll
from atoll.cli.verbs import VERBS
from atoll.config.sync_presets import SYNC_PRESETS
from atoll.config.train import EvalConfig
from atoll.core.device import device_kind, hardware_name
from atoll.kernels.quantized.block_types import Q4_0, Q8_0, BlockType
from atoll.training.evaluate import evaluate

FP32 = "float32"
BF16 = "bfloat16"
BOTH = (FP32, BF16)
TOLERANCE = {FP32: 1e-4, BF16: 2e-2}
UPDATE_TOLERANCE = {FP32: 1e-3, BF16: 0.1}
"""Of the change in the weights, as a share of its norm. It adds up the rounding of every gradient of every step."""
LOSSY_TOLERANCE = 2e-2
"""A quantizer or a top-k turns a difference in the last bit into one of a whole level, also in float32."""
TIMEOUT_S = 100
FELL_BACK = "Using the slower reference"


@dataclass(frozen=True)
class Case:
    name: str
    options: dict = field(default_factory=dict)
    """Options that must leave the results alone. The CPU runs without them, so many cases share one reference."""
    recipe: dict = field(default_factory=dict)
    """Options that change the results."""
    dtypes: tuple = (BF16,)
    family: str = "llama"
    layers: int = 1
    islands: int = 1
    prepare: tuple = ()
    is_lossy: bool = False
    on_mps: bool = False
    """Whether the strict device also runs it under the rules of MPS, in its last dtype."""
    on_old_card: bool = False
    """Whether the strict device is a card before sm_80. That has no Triton kernels, so it takes half the time."""
    block_type: BlockType | None = None
    """Of the model's matrices, if it is quantized."""


def table(cases):
    rows = []
    for case in cases:
        settings = {"capability": (7, 5)} if case.on_old_card else {}
        rows += [pytest.param(case, dtype, settings, id=f"{case.name}-{dtype}") for dtype in case.dtypes]
        if case.on_mps:
            marks = pytest.mark.strict_only
            rows.append(pytest.param(case, case.dtypes[-1], {"kind": "mps"}, id=f"{case.name}-mps", marks=marks))
    return pytest.mark.parametrize(("case", "dtype", "settings"), rows)


def layout(degrees, name="", dtypes=(BF16,), family="llama", recipe=None, **options):
    layers = 2 if "pp" in degrees or family == "minimax" else 1
    return Case(f"{degrees} {name}".strip(), {"layout": degrees, **options}, recipe or {}, dtypes, family, layers)


def offloaded(name, recipe=None, dtypes=(BF16,), on_mps=False, **tiers):
    return Case(name, ANY_MEMORY, recipe or {}, dtypes, layers=2, prepare=(forced(**tiers),), on_mps=on_mps)


def lossy_sync(preset, dtype=FP32, prepare=(), on_mps=False, **recipe):
    """Islands exchange fp32 weights and gradients whatever the dtype, so most presets need no second one."""
    recipe = {"sync": preset, "share": "equal", "steps": 3, **recipe}
    traits = {"prepare": prepare, "is_lossy": True, "on_mps": on_mps, "on_old_card": dtype == FP32}
    return Case(f"sync {preset}", {}, recipe, (dtype,), islands=2, **traits)


def exact_sync(preset, dtype=FP32, prepare=(), recipe=None, on_mps=False, **options):
    traits = {"prepare": prepare, "on_mps": on_mps, "on_old_card": dtype == FP32}
    return Case(f"sync {preset}", {"sync": preset, **options}, recipe or {}, (dtype,), islands=2, **traits)


# SGD shows a wrong factor in any gradient, which AdamW would hide. The clip acts at every step.
TRAIN = {"steps": 2, "batch": 4, "optimizer": "sgd", "lr": 0.5, "clip": 0.5, "weight_decay": 0.01, "holdout": 2}
ADAMW = {"optimizer": "adamw", "lr": 0.003, "steps": 3}
ADAMW_8BIT = ADAMW | {"optimizer": "adamw8bit"}
MUON = ADAMW | {"optimizer": "muon"}
LORA = {"lora": 4}
QLORA = LORA | {"kernels": "torch"}
"""The CPU's own kernels would quantize the activations."""
SWEEP = {"sweep": "lr=0.5,0.2", "lr": None}
ZEROTH_ORDER = {"optimizer": "zo", "lr": 3e-4, "clip": None, "zo_epsilon": 0.01, "zo_directions": 2}
PREFERENCES = {"lr": 0.05, "steps": 3}
DISTILL = {"teacher": "tiny", "distill_temperature": 2, "distill_weight": 0.7}
ANY_MEMORY = {"memory": "64GB"}
POOL = {"pool": True, "pool_codec": "fp32"}
ONE_STEP_ROUNDS = {"sync_every": 1}
OVER_NCCL = (share_gpu, as_local_island)
"""Without it, islands count as those of different machines, and exchange through the host."""

TRAINING = [
    Case("full", dtypes=BOTH, on_mps=True),
    Case("lora", recipe=LORA, dtypes=BOTH, on_mps=True),
    Case("dora and dropout", recipe=LORA | {"lora_targets": "v_proj,mlp", "dora": True, "lora_dropout": 0.2}),
    Case("lora and tokens", recipe=LORA | {"add_tokens": "<new>", "train_tokens": "257"}),
    Case("qlora", recipe=QLORA, on_mps=True, block_type=Q4_0),
    Case("qlora with experts", recipe=QLORA, family="mixtral", block_type=Q4_0),
    Case("qlora on an old card", recipe=QLORA, dtypes=(FP32,), on_old_card=True, block_type=Q4_0),
    Case("recompute and accumulation", {"recompute": "all", "micro_tokens": 128}, layers=2),
    Case("sweep", recipe=SWEEP),
    Case("zeroth order", recipe=ZEROTH_ORDER, dtypes=(FP32,), is_lossy=True, on_mps=True),
    Case("adamw8bit", recipe=ADAMW_8BIT, dtypes=(FP32,), is_lossy=True, on_mps=True),
    Case("muon", recipe=MUON, is_lossy=True, on_mps=True),
    offloaded("offloaded muon", MUON, (FP32,), weights="host", optimizer="host"),
    layout("fsdp=2", "muon", (FP32,), recipe=MUON),
    Case("dpo", recipe=PREFERENCES | {"objective": "dpo"}, dtypes=(FP32,), on_mps=True, on_old_card=True),
    Case("tp=2 kto", {"layout": "tp=2"}, PREFERENCES | {"objective": "kto"}, (FP32,), on_old_card=True),
    Case("distill", recipe=DISTILL, on_mps=True),
    offloaded("offloaded distill with top-k", DISTILL | {"teacher_top_k": 200}),
    layout("tp=2", "distill", (FP32,), recipe=DISTILL),
    Case("experts", family="mixtral"),
    Case("unpacked", family="lfm2", layers=2),
    offloaded("offloaded to disk", dtypes=BOTH, on_mps=True),
    layout("fsdp=2", dtypes=BOTH),
    Case("fsdp=2 zeropp", {"layout": "fsdp=2", "zeropp": "all"}, is_lossy=True),
    layout("tp=2", dtypes=(FP32,)),
    Case("tp=2 ladder", {"layout": "tp=2"}, {"ladder": 1}, layers=2),
    layout("pp=2", dtypes=BOTH, micro_batches=2),
    layout("cp=2", "ring", split_rows="all", cp_method="ring"),
    layout("cp=2", "ulysses", split_rows="all", cp_method="ulysses"),
    layout("cp=2", "linear attention", (FP32,), "minimax", split_rows="all"),
    layout("ep=2", family="mixtral"),
    layout("fsdp=2,tp=2", recompute="all"),
    Case("pool", POOL, dtypes=BOTH, layers=2, islands=2, on_mps=True),
    Case(
        "pool qlora dpo",
        POOL,
        QLORA | PREFERENCES | {"objective": "dpo"},
        (FP32,),
        layers=2,
        islands=2,
        block_type=Q4_0,
    ),
    Case("pool of int8 activations", POOL | {"pool_codec": "int8"}, layers=2, islands=2, is_lossy=True),
    exact_sync("exact", on_mps=True),
    exact_sync("exact", BF16, OVER_NCCL),
    exact_sync("coded", prepare=OVER_NCCL),
    exact_sync("sr-sgc", recipe=SWEEP, stragglers=1),
    exact_sync("m-sgc", recipe=SWEEP),
    Case("sync auto", islands=2, prepare=OVER_NCCL, is_lossy=True, dtypes=(FP32,), on_old_card=True),
    lossy_sync("delta", BF16),
    lossy_sync("lowrank", on_mps=True),
    lossy_sync("streaming", prepare=OVER_NCCL, sync_every=2, sync_delay=1),
    lossy_sync("diloco", **ONE_STEP_ROUNDS),
    lossy_sync("sparseloco", on_mps=True, **ONE_STEP_ROUNDS),
    lossy_sync("eager", **ONE_STEP_ROUNDS),
    lossy_sync("co2", **ONE_STEP_ROUNDS),
    lossy_sync("noloco", prepare=OVER_NCCL, **ONE_STEP_ROUNDS),
    lossy_sync("powersgd", prepare=OVER_NCCL, on_mps=True),
    lossy_sync("ef"),
    lossy_sync("ef21"),
    lossy_sync("econtrol"),
    lossy_sync("byte", **ZEROTH_ORDER),
    lossy_sync("fedavg", BF16, **ONE_STEP_ROUNDS),
    lossy_sync("cellm", **ONE_STEP_ROUNDS, **LORA),
]

UNREPEATABLE = [
    Case("dropout", family="gpt2"),
    Case("sync fedfix", recipe={"sync": "fedfix", "sync_every": 2}, dtypes=(FP32,), islands=2, on_old_card=True),
    Case(
        "sync fedcompass", recipe={"sync": "fedcompass", "sync_every": 2}, dtypes=(FP32,), islands=2, on_old_card=True
    ),
]
"""A device draws other dropout masks than the CPU, and these presets end their rounds by the clock."""

RESUMING = [
    Case("full", recipe=ADAMW, dtypes=BOTH, on_mps=True),
    offloaded("offloaded", ADAMW, weights="host", optimizer="host", activations="recomputed"),
    layout("fsdp=2", recipe=ADAMW),
    offloaded("offloaded adamw8bit", ADAMW_8BIT, weights="device", optimizer="host"),
]

GENERATION = [
    Case("plain", dtypes=BOTH, on_mps=True),
    Case("torch kernels", {"kernels": "torch"}),
    Case("chunked prefill and preemption", {"batch_tokens": 48, "cache_tokens": 112}, dtypes=(FP32,)),
    Case("no prefix cache", {"no_prefix_cache": True, "no_shared_attention": True, "tpot": 1}),
    Case("prompt lookup", {"speculate": 2}),
    Case("draft model", {"draft_model": "{model}", "speculate": 2}, dtypes=(FP32,), on_mps=True),
    Case("sparse attention over all pages", {"top_pages": 8}),
    Case("int8", {"quantize": "int8"}, is_lossy=True, on_mps=True),
    Case("sampling", recipe={"temperature": 0.8, "top_p": 0.9}, dtypes=(FP32,), on_mps=True),
    Case("experts", family="mixtral"),
    Case("Q4_0", on_mps=True, block_type=Q4_0),
    Case("Q4_0 experts", family="mixtral", block_type=Q4_0),
    Case("Q8_0", dtypes=(FP32,), block_type=Q8_0),
    Case("no paged cache", family="mamba", dtypes=(FP32,)),
]

SERVING_LAYOUTS = [
    layout("tp=2"),
    layout("pp=2"),
    layout("cp=2"),
    layout("ep=2", family="mixtral"),
    layout("dp=2", "disaggregated prefill", prefill_workers=1),
]

REINFORCEMENT = [
    Case("full", recipe={"kl": 0.5}, dtypes=BOTH, on_mps=True),
    Case("lora", recipe=LORA),
    layout("fsdp=2", recipe={"kl": 0.5}),
]

SHORT_PROMPTS = [PROMPTS[0], PROMPTS[1], PROMPTS[4]]
"""Two share a prefix of three pages, and one ends at a page's edge."""
NEW_TOKENS = 4
SMALL_CACHE = {"cache_tokens": 512, "max_running": 4}
"""By default an engine takes most of the card, on which other cases run at the same time."""


class Commands:
    """Starts the command in forked processes, which keep their logs and run folders in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def start(self, *arguments, prepare=(), **options):
        if "layout" in options:
            prepare = (share_gpu, *prepare)
        log = self.folder / f"log{len(self._started)}"
        self._started.append(Process([*arguments, *as_flags(options)], log, prepare))
        return self._started[-1]

    def result(self, *arguments, **options):
        return json.loads(finish(self.start(*arguments, json=True, **options)).output)

    def start_islands(self, count, options, prepare=(), joiner=None):
        """The first island's folder is `run`. `joiner` has the others' own options, and may replace `prepare`."""
        options = {**options, "out": self.folder / "run"}
        if count == 1:
            return [self.start("train", prepare=prepare, **options)]
        address = free_address()
        hosting = {"listen": address, "min_islands": count, "failure_timeout": 60}
        first = self.start("train", name="i0", prepare=prepare, **hosting, **options)
        own = {key: options.get(key) for key in ("device", "threads", "data")} | {"prepare": prepare} | (joiner or {})
        others = [
            self.start("train", join=address, name=f"i{index}", out=self.folder / f"i{index}", **own)
            for index in range(1, count)
        ]
        return [first, *others]

    def train(self, count, options, prepare=()):
        for island in self.start_islands(count, options, prepare):
            finish(island)
        return self.folder / "run"

    def close(self):
        for started in self._started:
            started.process.kill()
            started.process.join()


def finish(process, code=0):
    process.wait(code, TIMEOUT_S)
    assert FELL_BACK not in process.errors, process.errors
    return process


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    commands = Commands(tmp_path)
    yield commands
    commands.close()


@pytest.fixture
def settings():
    """Those of the strict device that a case changes. A real GPU ignores them."""
    return {}


@pytest.fixture(autouse=True)
def rules(request, settings, device):
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    case = parameters.get("case")
    if case and "layout" in case.options and device_kind(device) != "cuda":
        pytest.skip("--layout needs CUDA or the CPU")
    if parameters.get("dtype") == BF16 and device_kind(device) == "cuda" and not has_bfloat16(device):
        pytest.skip("this card has no bfloat16")
    with nullcontext() if request.config.getoption("real_gpu") else strict.configured(**settings):
        yield


def has_bfloat16(device):
    return torch.get_device_module(device.type).is_bf16_supported(including_emulation=False)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def saved(family, layers, block_type):
        widths = {"intermediate_size": 64} if block_type else {}
        folder = save_model(tmp_path_factory.mktemp(family), family, num_hidden_layers=layers, **widths)
        return quantized_twins(folder, tmp_path_factory.mktemp("twins"), block_type)[0] if block_type else folder

    return lambda case: saved(case.family, case.layers, case.block_type)


def unquantized(case, model):
    """The folder with the same values that stock transformers loads."""
    return model.with_name("expanded") if case.block_type else model


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    draw = random.Random(0)
    lengths = (1, 45, 3, 20, 17, 33, 8, 25)
    rows = [{"prompt": f"Say {n}", "completion": "".join(draw.choices("abc", k=n)), "bonus": 0} for n in lengths]
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def training_options(model_of, data):
    pairs = write_preferences(data.with_name("pairs.jsonl"))

    def options(case):
        rows = pairs if case.recipe.get("objective") in ("dpo", "kto") else data
        return {"model": model_of(case), "data": rows, "threads": 1, **TRAIN, **case.recipe}

    return options


@pytest.fixture(scope="module")
def cpu_run(training_options, tmp_path_factory):
    """The folder of a case's run on the CPU. Only a lossy preset needs several islands there."""

    @cache
    def run(count, options):
        commands = Commands(tmp_path_factory.mktemp("cpu"))
        try:
            return commands.train(count, dict(options) | {"device": "cpu", "dtype": FP32})
        finally:
            commands.close()

    return lambda case: run(case.islands if "sync" in case.recipe else 1, tuple(training_options(case).items()))


def cpu_loss(model, data):
    return evaluate(EvalConfig(model=str(model), data=str(data), device="cpu", dtype=FP32, threads=1))["loss"]


def assert_ran_on(run, device, dtype):
    assert f"in {dtype} on {device.type}" in events(run, "loaded")[-1]["message"]


def weight_update(run, start):
    trained = final_weights(run)
    return torch.cat([(trained[name] - start[name]).flatten() for name in start])


def assert_same_training(case, dtype, run, reference, model):
    tolerance = max(TOLERANCE[dtype], LOSSY_TOLERANCE if case.is_lossy else 0)
    assert column(run, "tokens") == column(reference, "tokens")
    for key in ("loss", "eval_loss", "balance_loss"):
        assert column(run, key) == pytest.approx(column(reference, key), rel=tolerance), key
    if case.is_lossy:
        # Some losses move by less than the tolerance, so a run that learned nothing must fail in another way.
        first, *_, last = column(run, "eval_loss")
        cpu_first, *_, cpu_last = column(reference, "eval_loss")
        assert last - first == pytest.approx(cpu_last - cpu_first, rel=0.25, abs=TOLERANCE[dtype] / 10)
        return
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=2 * tolerance)
    # AdamW takes a full step along a gradient that is all rounding, and the other two options change the shapes.
    if case.recipe.get("optimizer") != "adamw" and not {"add_tokens", "ladder"} & set(case.recipe):
        start = load_file(unquantized(case, model) / "model.safetensors")
        expected = weight_update(reference, start)
        assert (weight_update(run, start) - expected).norm() < UPDATE_TOLERANCE[dtype] * expected.norm()


def test_the_table_has_every_verb_and_sync_preset():
    presets = {(case.options | case.recipe).get("sync") for case in TRAINING + UNREPEATABLE}
    assert set(SYNC_PRESETS) <= presets
    verbs = set(VERBS) - {"relay"}  # It imports no torch.
    assert [verb for verb in verbs if not any(f"_{verb}_" in f"{name}_" for name in globals())] == []


@table(TRAINING)
def test_train(case, dtype, commands, training_options, cpu_run, device):
    options = training_options(case)
    is_over_nccl = case.prepare == OVER_NCCL and device_kind(device) == "cuda" and torch.distributed.is_nccl_available()
    launches = commands.folder / "nccl_launches"
    prepare = (*case.prepare, note_launches(launches)) if is_over_nccl else case.prepare
    run = commands.train(case.islands, options | case.options | {"dtype": dtype}, prepare)
    assert_ran_on(run, device, dtype)
    if is_over_nccl and case.name == "sync exact":  # Small payloads and point-to-point messages go by gloo.
        assert launches.read_text()
    # A model whose packed pass fails its check on the device runs a sample at a time, with the same results.
    assert ("cannot be packed" in events(run, "loaded")[0]["message"]) == (case.name == "unpacked")
    assert bool(events(run, "loaded")[0]["tiers"]) == ("memory" in case.options or options["optimizer"] == "zo")
    assert_same_training(case, dtype, run, cpu_run(case), options["model"])


@table(UNREPEATABLE)
def test_train_unrepeatably(case, dtype, commands, training_options, device, data):
    options = training_options(case) | {"holdout": None, "eval_data": data}
    islands = commands.start_islands(case.islands, options | {"dtype": dtype}, joiner={"eval_data": data})
    for island in islands:
        finish(island)
    run = commands.folder / "run"
    assert_ran_on(run, device, dtype)
    first, *_, last = column(run, "eval_loss")
    for model, loss in ((options["model"], first), (run / "model", last)):
        assert loss == pytest.approx(cpu_loss(model, data), rel=TOLERANCE[dtype])
    assert last < 0.95 * first


def killed_at_last_step(commands, options, prepare=()):
    """It leaves a whole checkpoint of step 1 or 2."""
    cue = signal_at(options["steps"], signal.SIGKILL)
    (island,) = commands.start_islands(1, options | {"checkpoint_every": 1}, (*prepare, cue))
    finish(island, -signal.SIGKILL)
    return commands.folder / "run"


@table(RESUMING)
def test_resume(case, dtype, commands, training_options, cpu_run):
    options = training_options(case) | case.options | {"dtype": dtype}
    run = killed_at_last_step(commands, options, case.prepare)
    commands.train(1, options | {"checkpoint_every": 1}, case.prepare)
    assert events(run, "resumed")[0]["step"] in (1, 2)
    assert_same_training(case, dtype, run, cpu_run(case), options["model"])


@pytest.mark.parametrize("begins_on_cpu", [False, True])
def test_resume_on_another_device(begins_on_cpu, commands, training_options, cpu_run, device):
    case = RESUMING[0]
    first, second = ("cpu", device_kind(device)) if begins_on_cpu else (device_kind(device), "cpu")
    options = training_options(case)
    run = killed_at_last_step(commands, options | {"device": first, "dtype": FP32})
    finish(commands.start("train", run / "config.toml", device=second))
    assert events(run, "resumed")
    assert_ran_on(run, device if begins_on_cpu else torch.device("cpu"), FP32)
    assert_same_training(case, FP32, run, cpu_run(case), options["model"])


def test_kill_an_island(commands, training_options, cpu_run, device):
    """The survivor is on the device, and the joiner has chosen the CPU."""
    case = TRAINING[0]
    options = training_options(case) | {"sync": "exact", "dtype": FP32}
    joiner = {"device": "cpu", "prepare": [signal_at(2, signal.SIGKILL)]}
    survivor, victim = commands.start_islands(2, options, joiner=joiner)
    finish(victim, -signal.SIGKILL)
    finish(survivor)
    run = commands.folder / "run"
    assert_ran_on(run, device, FP32)
    assert_ran_on(commands.folder / "i1", torch.device("cpu"), FP32)
    assert column(run, "islands") == [2, 1]
    assert_same_training(case, FP32, run, cpu_run(case), options["model"])


@table([Case("full", recipe={"steps": 4}, dtypes=(FP32,), on_mps=True, on_old_card=True)])
def test_join_a_run_that_is_under_way(case, dtype, commands, training_options, cpu_run):
    options = training_options(case)
    address = free_address()
    run = commands.folder / "run"
    joined = commands.folder / "joined"
    # The first island takes the snapshot after the step in which the joiner has come, and later waits for it to arrive.
    cues = [note_follower(commands.folder / "asked"), hold_at(2, commands.folder / "asked"), hold_at(3, joined / "go")]
    first = commands.start("train", **options, sync="exact", dtype=dtype, listen=address, out=run, prepare=cues)
    until(lambda: lines(run), TIMEOUT_S)
    joiner = commands.start("train", join=address, threads=1, out=joined)
    until(lambda: events(joined, "received"), TIMEOUT_S)
    (joined / "go").touch()
    finish(first)
    finish(joiner)
    assert_same_training(case, dtype, joined, cpu_run(case), options["model"])


def test_export_and_doctor_and_report(commands, training_options, cpu_run):
    case = TRAINING[0]
    run = commands.train(1, training_options(case) | {"dtype": FP32})
    commands.result("export", run, out=commands.folder / "model")
    torch.testing.assert_close(final_weights(commands.folder), final_weights(cpu_run(case)), rtol=0, atol=1e-4)
    assert commands.result("doctor", run)["state"] == "finished"
    commands.result("report", run, out=commands.folder / "report.html")
    assert "<svg" in (commands.folder / "report.html").read_text()


@table([Case("in memory", dtypes=BOTH, on_mps=True), Case("offloaded", ANY_MEMORY, dtypes=BOTH, on_mps=True)])
def test_eval(case, dtype, commands, model_of, data):
    loss = commands.result("eval", model=model_of(case), data=data, **case.options, dtype=dtype)["loss"]
    assert loss == pytest.approx(cpu_loss(model_of(case), data), rel=TOLERANCE[dtype])


@table([Case("dry run", on_mps=True)])
def test_data(case, dtype, commands, training_options):
    result = commands.result("data", **training_options(case), dtype=dtype)
    expected = commands.result("data", **training_options(case), device="cpu")
    for key in ("rows", "steps", "parameters", "disk_bytes"):
        assert result[key] == expected[key]
    assert 0 < result["memory_bytes"] < result["free_memory_bytes"] != expected["free_memory_bytes"]


def test_probe_and_plan(commands, device):
    result = commands.result("probe", out=commands.folder, prepare=[small_probes])
    compute = result["islands"][0]["hardware"]["compute"]
    assert compute["error"] is None
    assert compute["device"] == str(device)
    hardware = commands.folder / "probe.json"
    hardware.write_text(json.dumps(result))
    plan = commands.result("plan", model="tiny", hardware=hardware, steps=10, seq_len=64)
    assert hardware_name(device) in plan["hardware"]
    assert plan["plans"][0]["step_seconds"] > 0


def assert_near_greedy(model, prompt, answer, tolerance):
    """Each token is the likeliest one after those before it, or within the tolerance of its log-probability."""
    ids = TOKENIZER.encode(prompt)
    log_p = stock_log_p(model, ids + answer)[len(ids) - 1 : -1]
    chosen = log_p[range(NEW_TOKENS), answer]
    torch.testing.assert_close(chosen, log_p.max(1).values, rtol=tolerance, atol=0)


@table(GENERATION)
def test_generate(case, dtype, commands, model_of):
    model = model_of(case)
    prompts = write_prompts(commands.folder / "prompts.jsonl", SHORT_PROMPTS)
    recipe = {"model": model, "prompts": prompts, "max_tokens": NEW_TOKENS, "ignore_eos": True, **case.recipe}
    options = {key: model if value == "{model}" else value for key, value in case.options.items()}
    outputs = commands.result("generate", **recipe | SMALL_CACHE | options, dtype=dtype, threads=1)["outputs"]
    if "temperature" in recipe:
        assert outputs == atoll.generate(**recipe, device="cpu", dtype=FP32, threads=1)["outputs"]
        return
    tolerance = LOSSY_TOLERANCE if case.is_lossy else TOLERANCE[dtype]
    for prompt, output in zip(SHORT_PROMPTS, outputs, strict=True):
        assert_near_greedy(stock_model(unquantized(case, model)), prompt, output["token_ids"], tolerance)


@table(SERVING_LAYOUTS)
def test_generate_under_a_layout(case, dtype, model_of, tmp_path, monkeypatch):
    """The first rank is this process, so that the others can be forked."""
    model = model_of(case)
    # Context parallelism splits only a long prompt.
    prompts = [PROMPTS[6] * 2] if "cp" in case.name else SHORT_PROMPTS[1:]
    recipe = {"model": model, "prompts": write_prompts(tmp_path / "prompts.jsonl", prompts), "ignore_eos": True}
    with closing(ForkedWorkers(monkeypatch, tmp_path)) as workers:
        result = atoll.generate(**recipe, **SMALL_CACHE, **case.options, max_tokens=NEW_TOKENS, dtype=dtype, threads=1)
    assert FELL_BACK not in workers.processes[1].errors
    for prompt, output in zip(prompts, result["outputs"], strict=True):
        assert_near_greedy(stock_model(model), prompt, output["token_ids"], TOLERANCE[dtype])


@table([Case("with an adapter", dtypes=BOTH, on_mps=True)])
def test_serve(case, dtype, commands, model_of):
    model = model_of(case)
    adapted = save_adapter(commands.folder / "adapter", model)
    server = Server(commands.folder / "server", model=model, dtype=dtype, **SMALL_CACHE)
    try:
        loaded = server.ready().http.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "adapter"})
        assert loaded.status_code == 200, loaded.text
        for name, reference in (("m", stock_model(model)), ("a", adapted)):
            reply = server.complete(SHORT_PROMPTS, model=name, max_tokens=NEW_TOKENS, logprobs=1, echo=True)
            for prompt, choice in zip(SHORT_PROMPTS, reply["choices"], strict=True):
                ids = ids_of(choice)
                expected = stock_log_p(reference, ids)[range(len(ids) - 1), ids[1:]]
                assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), TOLERANCE[dtype])
                assert_near_greedy(reference, prompt, ids[-NEW_TOKENS:], TOLERANCE[dtype])
        schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}}
        request = {"messages": [{"role": "user", "content": "Well?"}], "response_format": schema, "max_tokens": 8}
        reply = server.http.post("/v1/chat/completions", json=request).json()
        assert json.loads(reply["choices"][0]["message"]["content"]) in (True, False)
        assert FELL_BACK not in server.errors, server.errors
    finally:
        server.end()


@pytest.fixture(scope="module")
def rl_options(model_of, data, tmp_path_factory):
    rewards = tmp_path_factory.mktemp("rewards") / "reward.py"
    rewards.write_text(REWARDS)
    options = {
        "model": model_of(REINFORCEMENT[0]),
        "data": data,
        "reward": f"{rewards}:varied",
        "threads": 1,
        "max_running": 8,
    }
    return options | {"steps": 2, "batch": 2, "group_size": 3, "max_tokens": 4, "optimizer": "sgd", "lr": 0.3}


@table(REINFORCEMENT)
def test_rl(case, dtype, commands, rl_options, device):
    run = commands.folder / "run"
    finish(commands.start("rl", **rl_options, **case.recipe, **case.options, dtype=dtype, out=run))
    assert_ran_on(run, device, dtype)
    assert min(column(run, "grad_norm")) > 0
    # The trainer's log-probabilities are the engine's, also after the engine has taken new weights.
    assert max(column(run, "log_ratio")) < TOLERANCE[dtype]
    if dtype == BF16:
        return  # Its rounding changes sampled tokens, and with them the rewards.
    reference = commands.folder / "cpu"
    finish(commands.start("rl", **rl_options, **case.recipe, device="cpu", dtype=FP32, out=reference))
    assert completions_of(run) == completions_of(reference)
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=1e-3)
    torch.testing.assert_close(final_weights(run), final_weights(reference), rtol=0, atol=1e-4)
