"""The planner's memory against the trainer's and the serving engine's."""

from dataclasses import replace

import pytest
import torch
from families import save_model

import atoll
from atoll.config.layout import Degrees
from atoll.config.plan import PlanConfig
from atoll.kernels.select import select_backend
from atoll.planning.cost.serving import ReplicaCost
from atoll.planning.cost.setup import IslandHardware
from atoll.planning.cost.step import step_cost
from atoll.planning.hardware.machines import CARDS, Cluster, MachineGroup
from atoll.planning.read_model import read_shape
from atoll.planning.search import LayoutSearch
from atoll.planning.workload import find_workload
from atoll.serving.kv_cache.cache import KVCache
from atoll.training.job import prepare_job
from atoll.training.memory.planner import empty_model_of, fit_job, size_job

CPU = torch.device("cpu")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 4}
THREE_STATES = """
from atoll.training.optim.base import Optimizer


class ThreeStates(Optimizer):
    state_names = ("first", "second", "third")

    def update(self, weights, gradients, state, step):
        pass
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: save_model(folder / name, name, **SIZES, tie_word_embeddings=False) for name in ("llama", "mixtral")}


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim" / "three_states.py").write_text(THREE_STATES)
    monkeypatch.setenv("ATOLL_PLUGINS", str(tmp_path))


def planned_state_bytes(options):
    degrees = Degrees.parse(options.get("layout"))
    config = PlanConfig(**options)
    cluster = Cluster((MachineGroup(CARDS["h100"].machine("h100", config.dtype), degrees.size),))
    run = find_workload(config, read_shape(config.model, False), cluster)
    island = IslandHardware(cluster, run.batch)
    setup = LayoutSearch(run.work, island, config).default_setup(degrees)
    return step_cost(run.work, island, setup).memory.state


def trainers_state_bytes(options):
    job = prepare_job(atoll.TrainConfig(**options, data="builtin:train"), weights=False)
    if job.config.optimizer == "zo" and not job.config.layout:
        return fit_job(job, CPU, None).sizing.state_bytes
    return size_job(job, empty_model_of(job), CPU, 2**40).state_bytes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"optimizer": "sgd"}),
        ("llama", {"optimizer": "three_states"}),
        ("llama", {"optimizer": "three_states", "layout": "fsdp=4"}),
        ("llama", {"optimizer": "zo", "sweep": "lr=1e-6,2e-6"}),
        ("llama", {"optimizer": "zo", "sweep": "lr=1e-6,2e-6", "layout": "fsdp=2"}),
        ("llama", {"sweep": "lr=1e-4,2e-4,3e-4"}),
        ("llama", {"sweep": "lr=1e-4,2e-4", "layout": "fsdp=2"}),
        ("llama", {"lora": 8}),
        ("llama", {"layout": "dp=2"}),
        ("llama", {"layout": "fsdp=4", "zero": 1, "dtype": "bfloat16"}),
        ("llama", {"layout": "fsdp=4", "zero": 2, "dtype": "bfloat16"}),
        ("llama", {"layout": "fsdp=4", "shard_degrees": "2,2"}),
        ("mixtral", {"layout": "ep=2"}),
        ("mixtral", {"layout": "fsdp=2,ep=2", "zero": 1}),
    ],
    ids=str,
)
def test_plan_and_train_count_the_same_model_state(family, options, models, plugins):
    options = {"model": str(models[family]), "steps": 2, "seq_len": 32, "dtype": "float32", **options}
    assert planned_state_bytes(options) == pytest.approx(trainers_state_bytes(options), rel=1e-4)


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "fsdp=2,tp=2,pp=2"])
def test_plan_and_train_nearly_agree_under_model_parallelism(layout, models):
    options = {"model": str(models["llama"]), "steps": 2, "seq_len": 32, "dtype": "float32", "layout": layout}
    # The trainer divides the norms too, and the planner counts them on every rank of tp.
    assert planned_state_bytes(options) == pytest.approx(trainers_state_bytes(options), rel=0.005)


@pytest.mark.parametrize("cache_dtype", ["auto", "float32", "int8", "int4"])
def test_a_planned_kv_cache_block_has_the_engines_size(llamas, cache_dtype):
    shape = replace(read_shape(str(llamas["8b"]), False), num_blocks=3)
    cache = KVCache(select_backend(CPU, torch.bfloat16), keep_key_means=False, dtype_name=cache_dtype)
    keys = torch.empty(1, shape.num_kv_heads // 2, shape.head_dim)
    for index in range(shape.num_blocks):
        cache.layer(index, keys, keys)
    replica = ReplicaCost(shape, CARDS["h100"].machine("h100", "bfloat16"), tp=2, pp=1, cache_dtype=cache_dtype)
    assert replica.kv_block_bytes == cache.page_bytes
