"""Running blocks one at a time gives autograd's gradients, and keeps in memory only what it must."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

from atoll.models.dropout import seed_dropout
from atoll.parallel.activation_offload import ActivationOffload
from atoll.parallel.block_runner import Activations, BlockRunner

NUM_BLOCKS = 3


def make_runner(folder, recompute, offloads):
    weights = torch.randn(NUM_BLOCKS, 8, 8, requires_grad=True)

    def block(index, x, call):
        return x + F.dropout((x @ weights[index]).tanh(), 0.5)

    offload = ActivationOffload(folder, 0, weights) if offloads else None
    return BlockRunner(SimpleNamespace(block=block), recompute, offload), block, weights


def start(x, dropout_key):
    return Activations(x, [None] * NUM_BLOCKS, dropout_key, needs_backward=True)


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_outputs_and_gradients_equal_those_of_one_graph(tmp_path, recompute, offloads):
    runner, block, weights = make_runner(tmp_path, recompute, offloads)
    inputs = [torch.randn(length, 8, requires_grad=True) for length in (5, 3)]
    micro_batches = [start(x.detach(), key) for key, x in enumerate(inputs)]
    for index in range(NUM_BLOCKS):
        for activations in micro_batches:
            runner.forward_block(activations, index)
    outputs = [activations.value for activations in micro_batches]
    # The outputs serve as their own gradients.
    for index in reversed(range(NUM_BLOCKS)):
        for activations in reversed(micro_batches):
            runner.backward_block(activations, index)
    weight_gradient = weights.grad
    weights.grad = None

    for key, x in enumerate(inputs):
        y = x
        for index in range(NUM_BLOCKS):
            seed_dropout(key, index)
            y = block(index, y, None)
        y.backward(y.detach())
        assert torch.equal(outputs[key], y)
        assert torch.equal(micro_batches[key].value, x.grad)
    assert torch.equal(weight_gradient, weights.grad)


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_an_offloaded_input_leaves_memory(tmp_path, recompute, offloads):
    runner, _, _ = make_runner(tmp_path, recompute, offloads)
    activations = start(torch.randn(5, 8), 0)
    inputs = []
    for index in range(NUM_BLOCKS):
        inputs.append(StorageWeakRef(activations.value.untyped_storage()))
        runner.forward_block(activations, index)
    # The last block's input may still be on its way to disk.
    assert [storage.expired() for storage in inputs[:-1]] == [offloads] * (NUM_BLOCKS - 1)
