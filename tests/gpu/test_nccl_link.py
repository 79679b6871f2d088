"""The link between islands that have GPUs."""

import pytest
import torch.distributed as dist
from gpu import nccl_programs as programs
from gpu.nccl_programs import run_ranks

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="torch has no NCCL")


def test_a_collective_ends_and_is_timed_when_its_data_has_arrived(tmp_path):
    run_ranks(programs.exchange_by_nccl, 2, tmp_path)


def test_gloo_carries_tensors_from_the_gpu_and_the_host_in_one_order(tmp_path):
    run_ranks(programs.exchange_by_gloo, 2, tmp_path)


@pytest.mark.strict_only
def test_neither_nccl_nor_gloo_makes_the_host_wait_for_the_gpu(tmp_path):
    run_ranks(programs.count_syncs, 2, tmp_path)


def test_a_message_that_any_member_has_aborted_has_not_arrived(tmp_path):
    run_ranks(programs.abort_a_message, 3, tmp_path)


def test_connecting_can_be_given_up(tmp_path):
    run_ranks(programs.give_up_connecting, 2, tmp_path)
