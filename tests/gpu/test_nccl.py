"""The rules of the strict device's NCCL. Those that end without a deadlock are also checked against a real NCCL."""

import pytest
import torch.distributed as dist
from gpu import nccl_programs as programs
from gpu.nccl_programs import run_ranks

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="torch has no NCCL")


def test_only_dense_device_tensors_travel_and_in_order_whatever_their_tags(tmp_path):
    run_ranks(programs.transfer_in_order, 2, tmp_path)


def test_only_is_completed_tells_whether_work_has_ended_and_an_abort_ends_it(tmp_path):
    run_ranks(programs.complete_late_then_abort, 2, tmp_path)


def test_two_ranks_on_one_gpu_are_refused(tmp_path):
    run_ranks(programs.share_a_host_id, 2, tmp_path)


@pytest.mark.strict_only
def test_a_dead_peer_blocks_the_host_until_an_abort_which_leaves_garbage(tmp_path):
    run_ranks(programs.hang_on_dead_peer, 2, tmp_path)


@pytest.mark.strict_only
def test_the_first_call_of_a_group_and_of_a_pair_block_the_host(tmp_path):
    run_ranks(programs.block_in_first_calls, 2, tmp_path)


@pytest.mark.strict_only
def test_groups_that_are_called_in_different_orders_deadlock(tmp_path):
    run_ranks(programs.call_groups_in_opposite_orders, 2, tmp_path, NCCL_LAUNCH_ORDER_IMPLICIT="1")


@pytest.mark.strict_only
def test_unequal_sizes_are_reported(tmp_path):
    run_ranks(programs.send_unequal_sizes, 2, tmp_path, STRICT_DEADLOCK_S="1")
