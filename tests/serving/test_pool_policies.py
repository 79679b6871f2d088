"""How a pool splits the model and compresses activations, and how the router treats its replicas."""

import math

import pytest

from atoll.serving.messages import EngineReport, RequestUpdate, SamplingParams
from atoll.serving.pool.link_codec import FormatChooser
from atoll.serving.pool.messages import MachineReport, MeasuredLink
from atoll.serving.pool.split import ServingMachine, Splitter
from atoll.serving.router import NoReplica, RoutedReplica, RoutedRequest, Router
from atoll.serving.runner.shard_memory import ModelBytes

GB = 10**9


def splitter(num_blocks=20, cache_bytes_per_token=1000):
    return Splitter(ModelBytes([GB // 2] * num_blocks, GB // 2, GB // 2, 0, 0, cache_bytes_per_token), 2, 1024, 8192)


def machine(number, memory_gb, speed=1.0, bytes_per_weight=2):
    link = MeasuredLink(0.05, 1e6) if number else MeasuredLink(0, math.inf)
    return ServingMachine(number, MachineReport(int(memory_gb * GB), bytes_per_weight, speed), link)


def test_stages_follow_speed_as_far_as_memory_allows():
    assert splitter().split([machine(0, 11), machine(1, 11, speed=2)])[0].sizes == (6, 14)
    assert splitter().split([machine(0, 11), machine(1, 3, speed=2)])[0].sizes == (15, 5)
    assert splitter().split([machine(0, 11), machine(1, 3, speed=2, bytes_per_weight=4)])[0].sizes == (18, 2)
    assert splitter().split([machine(0, 5), machine(1, 5)]) == []


def test_a_fast_machine_is_not_filled_at_the_cost_of_the_context():
    """With its KV cache, a block takes 1.32 GB at 8,192 tokens, and 0.70 GB at 2,048."""
    large_cache = splitter(cache_bytes_per_token=100_000)
    assert large_cache.split([machine(0, 12), machine(1, 20, speed=9)])[0].sizes == (5, 15)
    assert large_cache.split([machine(0, 11), machine(1, 8, speed=9)])[0].sizes == (9, 11)


def test_a_server_without_room_only_forwards():
    (split,) = splitter().split([machine(0, 0.1), machine(1, 7), machine(2, 7)])
    assert sorted(split.machines) == [1, 2]


def test_a_model_of_one_block_has_one_stage():
    assert [split.sizes for split in splitter(1).split([machine(0, 2), machine(1, 1)])] == [(1,)]


def test_a_loss_leaves_the_other_replicas_alone():
    machines = [machine(number, 7) for number in range(6)]
    before = splitter().split(machines)
    assert [set(split.machines) for split in before] == [{0, 1}, {2, 3}, {4, 5}]
    after = splitter().split([each for each in machines if each.id not in (1, 5)], before)
    assert before[1] in after and {split.machines for split in after} == {before[1].machines, (0, 4)}


def test_auto_stays_exact_until_the_link_would_hold_up_the_stages():
    def prefill_format(chooser):
        return chooser.choose(512 * 2048, compute_s=2, has_prefill=True)

    choosers = [FormatChooser("auto", MeasuredLink(0.05, mbit * 1e6 / 8)) for mbit in (100, 10, 1)]
    assert [prefill_format(chooser) for chooser in choosers][::2] == ["fp32", "int4"]
    assert prefill_format(choosers[1]) in ("bf16", "int8")
    assert choosers[1].choose(2048, compute_s=0.1, has_prefill=False) == "fp32"

    fast = choosers[0]
    fast.record_transfer(4_000_000, 30)
    assert prefill_format(fast) == "fp32"
    fast.record_transfer(4_000_000, 30)
    fast.record_transfer(4_000_000, 30)
    assert prefill_format(fast) == "int4"
    fast.record_transfer(500_000, 0.09)
    assert prefill_format(fast) == "fp32"


def submit(router, updates=None):
    on_update = (lambda update: updates.append(update) or True) if updates is not None else (lambda _: True)
    return router.submit([RoutedRequest([1], SamplingParams(100), on_update)])[0]


def test_the_router_gives_a_replica_of_a_third_of_the_speed_a_third_of_the_requests():
    router = Router(print)
    replicas = [RoutedReplica(lambda *_: None, 1000) for _ in range(2)]
    for replica, decode_s in zip(replicas, (0.3, 0.1), strict=True):
        router.add_replica(replica)
        router.on_report(replica, EngineReport([], {}, {}, decode_s=decode_s))
    submit(router)
    assert [len(replica.request_ids) for replica in replicas] == [0, 1]
    for _ in range(39):
        submit(router)
    assert [len(replica.request_ids) for replica in replicas] == [10, 30]


def test_in_a_pool_a_request_outlives_any_number_of_replicas_while_it_makes_progress():
    router = Router(print, keeps_requests=True)
    sent = []
    updates = []

    def new_replica():
        replica = RoutedReplica(lambda *commands: sent.extend(commands), 1000)
        router.add_replica(replica)
        return replica

    replica = new_replica()
    request_id = submit(router, updates)
    for token in range(5):
        router.on_report(replica, EngineReport([RequestUpdate(request_id, [token])], {}, {}))
        router.withdraw_replica(replica, "Lost.")
        router.expect_no_replica("Waiting for machines.")
        with pytest.raises(NoReplica, match="Waiting for machines"):
            submit(router)
        replica = new_replica()
    assert sent[-1].output == [0, 1, 2, 3, 4]
    for _ in range(2):
        assert not updates[-1].finish
        router.withdraw_replica(replica, "Lost.")
        replica = new_replica()
    assert "tried on 3 replicas" in updates[-1].error
