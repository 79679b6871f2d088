"""The cost model against built models, torch's counter, formulas and the engine's own counters."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from families import FAMILIES, save_model, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from processes import Process, as_flags, lines
from torch.utils.flop_counter import FlopCounterMode

from atoll.config.layout import Degrees
from atoll.config.plan import PlanConfig
from atoll.parallel.pipeline import formulas
from atoll.parallel.pipeline.presets import KINDS
from atoll.planning.cost.block import PassTimes
from atoll.planning.cost.links import GroupLinks
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.cost.step import balance_stages, step_cost
from atoll.planning.hardware.machines import CARDS, Cluster, MachineGroup, NetworkLink
from atoll.planning.inspection import inspect_model
from atoll.planning.read_model import read_shape
from atoll.planning.search import LayoutSearch
from atoll.planning.simulate.pipeline import simulate_pipeline

H100 = CARDS["h100"].machine("h100", "auto")


def island_of(devices, rows, machine=H100, **network):
    return IslandHardware(Cluster((MachineGroup(machine, devices),), **network), rows)


def work_of(folder, row=4096, **options):
    return StepWorkload(read_shape(str(folder), False), row, row, row, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_are_the_built_models(family, tmp_path):
    (model := tiny_model(family)).config.save_pretrained(tmp_path)
    assert read_shape(str(tmp_path), False).num_parameters == model.num_parameters()


def test_the_quick_reading_of_a_llama_is_the_general_one(llamas):
    quick, general = read_shape(str(llamas["405b"]), False), inspect_model(str(llamas["405b"]), False)
    assert quick.num_parameters == 405_853_388_800
    assert replace(quick, matrices=()) == replace(general, matrices=())
    assert all(quick.dense_weights(tp) == general.dense_weights(tp) for tp in (1, 3, 8, 16))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_moe"])
def test_products_are_those_that_torch_counts(family, tmp_path):
    model = tiny_model(family, **{"experts_implementation": "eager"} if "moe" in family or family == "mixtral" else {})
    model.config.save_pretrained(tmp_path)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(40)[None], use_cache=False).logits.sum().backward()
    counted = sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if "bmm" not in str(op))
    free = {"attention_flops": math.inf, "memory_bytes_per_s": math.inf, "block_overhead_s": 0.0}
    machine = replace(H100, matmul_flops=1.0, **free)
    assert step_cost(work_of(tmp_path, 40), island_of(1, 1, machine), Setup(Degrees())).seconds == pytest.approx(
        counted
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"layout": "dp=2"}),
        ("llama", {"layout": "fsdp=2", "micro_tokens": 512}),
        ("llama", {"layout": "fsdp=3", "zero": 2}),
        ("llama", {"layout": "tp=2", "overlap": "none"}),
        ("llama", {"layout": "pp=2"}),
        ("llama", {"layout": "cp=2", "split_rows": "all"}),
        ("mixtral", {"layout": "ep=2", "hot_experts": 0}),
    ],
)
def test_bytes_are_near_the_engines_own_count(family, options, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 4}
    model = save_model(tmp_path / "model", family, **sizes, tie_word_embeddings=False, router_aux_loss_coef=0.0)
    job = {"model": model, "batch": 12, "seq_len": 256, "dtype": "float32", **options}
    Process(
        ["train", *as_flags(job | {"data": "builtin:train", "steps": 2, "out": tmp_path / "run", "threads": 1})],
        tmp_path / "log",
    ).wait()
    degrees, machine = Degrees.parse(options["layout"]), replace(H100, itemsize=4, is_cpu=True)
    work, island = work_of(model, 256), island_of(degrees.size, 12, machine)
    planned = step_cost(work, island, LayoutSearch(work, island, PlanConfig(**job)).default_setup(degrees)).num_bytes
    # Norms are left out, rows lose their last token, and routing is uneven.
    assert planned * degrees.size == pytest.approx(lines(tmp_path / "run")[-1]["bytes_within_machines"], rel=0.05)


def test_a_gather_goes_along_rails_and_then_within_machines():
    machine = replace(
        H100, intra_node=NetworkLink(100.0, 0.0), inter_node=NetworkLink(8 * 10.0, 0.0), link_efficiency=1.0
    )
    assert GroupLinks(machine, 32, 1, 8, True).all_gather(3200).seconds == pytest.approx(
        3 * 3200 / (32 * 10) + 7 * 3200 / (8 * 100)
    )


def test_rail_only_costs_dense_layouts_nothing_and_experts_a_detour(llamas, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 1024, "num_local_experts": 64, "num_experts_per_tok": 8}
    type(tiny_model("mixtral").config)(**sizes).save_pretrained(tmp_path)

    def seconds(folder, degrees):
        islands = (island_of(64, 64, is_rail_only=rails) for rails in (False, True))
        return [step_cost(work_of(folder), island, Setup(degrees, 4)).seconds for island in islands]

    fat, rails = seconds(llamas["70b"], Degrees(fsdp=4, tp=8, pp=2))
    assert fat == rails
    fat, rails = seconds(tmp_path, Degrees(ep=64))
    assert fat < rails


@pytest.mark.parametrize("kind", KINDS)
def test_simulated_schedules_take_what_their_formulas_say(kind, llamas):
    setup = Setup(Degrees(pp=4), 12, pipeline=kind, chunks=2 if kind in ("interleaved", "breadth-first") else 1)
    price = step_cost(work_of(llamas["8b"]), island_of(4, 12), setup)
    even = replace(
        price,
        passes=(PassTimes(1, 1, 1),) * len(price.passes),
        hop_bytes=0,
        hops=(NetworkLink(1, 0),) * len(price.hops),
    )
    assert max(spans[-1].end for spans in simulate_pipeline(even, 12)) == formulas.step_time(kind, 4, 12, 2)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9), st.integers(1, 8)), min_size=1, max_size=3),
    st.integers(3, 9),
)
def test_stages_are_those_of_brute_force(ranks, blocks):
    costs, extras, rooms = zip(*ranks, strict=True)

    def slowest(stages):
        return max(extra + size * cost for size, cost, extra in zip(stages, costs, extras, strict=True))

    ways = [way for way in itertools.product(*(range(1, room + 1) for room in rooms)) if sum(way) == blocks]
    found = balance_stages(blocks, tuple(range(len(ranks))), costs, extras, rooms)
    assert sum(found) == blocks
    assert not ways or (found in ways and slowest(found) == min(map(slowest, ways)))


@pytest.mark.parametrize(("name", "devices", "rows"), [("8b", 16, 32), ("70b", 32, 32)])
def test_the_search_finds_what_trying_every_layout_finds(name, devices, rows, llamas):
    search = LayoutSearch(work_of(llamas[name]), island_of(devices, rows), PlanConfig())
    layouts = (each for each in Degrees().others(devices) if not search.refusal(each))
    tried = [price.seconds for each in layouts if (price := search.tune(each))]
    # The search also simulates its pipelines.
    assert search.rank_layouts(8)[0].seconds <= 1.02 * min(tried)


def test_more_memory_never_gives_a_slower_plan(llamas):
    work, times = work_of(llamas["70b"]), []
    for gigabytes in (45, 60, 80, 141):
        island = island_of(32, 64, replace(H100, memory_bytes=gigabytes * 1e9))
        prices = LayoutSearch(work, island, PlanConfig()).rank_layouts(4)
        assert all(price.fits for price in prices)
        times.append(prices[0].seconds)
    # train's defaults are kept where they lose less than 5%.
    assert all(later <= 1.05 * earlier for earlier, later in itertools.pairwise(times)) and times[-1] < times[0]
