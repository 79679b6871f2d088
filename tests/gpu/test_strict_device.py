"""The strict device itself. Refusals are matched by their message, since a bug in the device can look like one."""

import copy
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import strict
import torch
from processes import Process, column
from torch.nn import functional as F

pytestmark = pytest.mark.strict_only

MIXED = "Expected all tensors to be on the same device"
INDEX = torch.tensor([0, 2])
HOST = torch.ones(4, 8)


@pytest.fixture
def x(device):
    return torch.arange(32.0).view(4, 8).to(device)


def in_thread(work):
    with ThreadPoolExecutor(1, "second") as pool:
        return pool.submit(work).result()


REFUSALS = {
    "add": (lambda x: x + HOST, MIXED),
    "matmul": (lambda x: x @ HOST.T, MIXED),
    "cat": (lambda x: torch.cat([x, HOST]), MIXED),
    "index_select": (lambda x: x.index_select(0, INDEX), MIXED),
    "into a CPU scalar": (lambda x: torch.zeros(()).add_(x.sum()), MIXED),
    "device index": (lambda x: HOST[INDEX.to(x.device)], "indices should be either on cpu"),
    "numpy": (lambda x: x.numpy(), "can't convert strict:0 device type tensor to numpy"),
    "generator": (lambda x: x.normal_(generator=torch.Generator()), "device type for generator but found 'cpu'"),
    "integer matmul": (lambda x: x.long() @ x.long().T, "addmm_cuda\" not implemented for 'torch.int64'"),
    "few rows": (lambda x: torch._int_mm(x.char(), x.char().T), "needs to be greater than 16, but got 4"),
    "odd columns": (lambda x: torch._int_mm(x.char().repeat(5, 1), x.char().T), "a multiple of 8, but got 4"),
    "CPU kernel": (
        lambda x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*[x[None, None]] * 3),
        "with arguments from the 'CUDA' backend",
    ),
    "ordinal": (lambda x: x.to("strict:1"), "invalid device ordinal 1"),
    "pinning": (lambda x: x.pin_memory(), "Only dense CPU tensors can be pinned"),
    "freed storage": (lambda x: (x.untyped_storage().resize_(0), x + 1), "The storage was resized to 0"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refuses_what_cuda_would(x, name):
    work, message = REFUSALS[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        work(x)


MPS_REFUSALS = {
    "float64": (lambda x: x.double(), "MPS framework doesn't support float64"),
    "missing op": (lambda x: x.take(INDEX.to(x.device)), "'aten::take' with arguments from the 'MPS' backend"),
    "qr": (torch.linalg.qr, "'aten::linalg_qr' with arguments from the 'MPS' backend"),
    "thread": (lambda x: in_thread(lambda: x + 1), "MPS is not thread-safe: second_0"),
    "memory": (lambda x: torch.accelerator.get_memory_info(), "not a DeviceAllocator"),
    "graphs": (lambda x: torch.strict.CUDAGraph, "no attribute 'CUDAGraph' under the rules of mps"),
}


@pytest.mark.parametrize("name", MPS_REFUSALS)
def test_refuses_what_mps_would(x, name):
    work, message = MPS_REFUSALS[name]
    work(x)
    with strict.configured(kind="mps"):
        x.clone().requires_grad_().square().sum().backward()
        with pytest.raises((RuntimeError, TypeError, AttributeError), match=message):
            work(x)


def test_old_cards_have_no_bfloat16_matmul(x):
    with strict.configured(capability=(7, 5)):
        assert not torch.strict.is_bf16_supported(including_emulation=False)
        assert (x.half() @ x.half().T).dtype == torch.float16
        with pytest.raises(RuntimeError, match="requires compute capability 8"):
            x.bfloat16() @ x.bfloat16().T


def test_devices_do_not_mix(x):
    with strict.configured(num_devices=2):
        other = x.to("strict:1").requires_grad_()
        other.square().sum().backward()
        assert other.grad.device == torch.device("strict:1")
        assert torch.equal(other.grad.cpu(), 2 * x.cpu())
        with torch.accelerator.device_index(1):
            assert torch.zeros(1, device="strict").device.index == 1
            assert in_thread(torch.accelerator.current_device_index) == 0
        with pytest.raises(RuntimeError, match="two devices, strict:0 and strict:1"):
            x + other


def set_number(index):
    return lambda x: x.__setitem__(index(x), 1.0)


COUNTS = {
    "views": (lambda x: x.T[1:].unsqueeze(0).detach(), 0, 0),
    "pointwise": (lambda x: x * torch.tensor(2.0) % 16, 2, 0),
    "composite": (lambda x: x.logsumexp(-1), 9, 0),
    "cast": (lambda x: x.half(), 1, 0),
    "item": (lambda x: x.sum().item(), 1, 1),
    "tolist": (lambda x: x.tolist(), 0, 1),
    "upload": (lambda x: torch.tensor([1], device=x.device), 0, 1),
    "pageable upload": (lambda x: HOST.to(x.device, non_blocking=True), 0, 1),
    "pinned upload": (lambda x: HOST.pin_memory().to(x.device, non_blocking=True), 0, 0),
    "pinned download": (lambda x: x.to("cpu", non_blocking=True), 0, 0),
    "nonzero": (lambda x: x.nonzero(), 3, 1),
    "mask": (lambda x: x[x > 3], 2, 1),
    "CPU index": (lambda x: x[INDEX], 1, 1),
    "number into a slice": (set_number(lambda x: 0), 1, 0),
    "number under a mask": (set_number(lambda x: x > 3), 2, 0),
    "number at indices": (set_number(lambda x: x.new_zeros(1, dtype=torch.long)), 2, 1),
    "repeats": (lambda x: torch.repeat_interleave(x[0].long()), 2, 1),
    "repeats of known size": (lambda x: torch.repeat_interleave(x[0].long(), output_size=28), 2, 0),
    "foreach": (lambda x: torch._foreach_mul_(list(x), 2.0), 1, 0),
    "foreach with gaps": (lambda x: torch._foreach_mul_(list(x.T), 2.0), 8, 0),
    "synchronize": (lambda x: torch.accelerator.synchronize(), 0, 1),
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts_launches_and_syncs(x, name):
    work, launches, syncs = COUNTS[name]
    with strict.counting() as counts:
        work(x)
    assert (counts.launches, counts.syncs) == (launches, syncs), counts


def test_counts_bytes_and_names_the_line_of_a_sync(x):
    with strict.counting() as counts:
        x.half().cpu().to(x.device)[0].cpu()
    assert (counts.host_to_device_bytes, counts.device_to_host_bytes) == (64, 80)
    assert {site.partition(":")[0] for site in counts.sync_sites} == {
        "download test_strict_device.py",
        "upload test_strict_device.py",
    }


def test_memory_runs_out_and_stays_reserved_until_the_cache_is_emptied(device):
    with strict.configured(memory_bytes=torch.accelerator.memory_allocated() + 2**20):
        free, _ = torch.accelerator.get_memory_info()
        held = torch.empty(free, dtype=torch.uint8, device=device)
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            held[:4] + 1
        del held
        assert torch.accelerator.get_memory_info()[0] == 0
        torch.accelerator.empty_cache()
        assert torch.accelerator.get_memory_info()[0] == free


def test_new_memory_is_poisoned(x):
    assert torch.empty_like(x).isnan().all()
    x.untyped_storage().resize_(0)
    assert x.untyped_storage().nbytes() == 0
    x.untyped_storage().resize_(x.nbytes)
    assert x.isnan().all()


def test_tensors_behave_as_plain_ones(x):
    layer = torch.nn.Linear(8, 4, bias=False)
    weight = layer.weight
    assert layer.to(x.device).weight is weight
    weight.data = x[:]
    x.add_(1)
    assert torch.equal(copy.deepcopy(layer).weight, x)
    assert torch.equal(torch.add(x, x, out=x.new_empty(0)), 2 * x)
    with torch.inference_mode():
        assert (x + 1).is_inference()
    assert not (x + 1).is_inference()
    with torch.device("meta"):
        assert torch.empty(1).is_meta


@pytest.mark.parametrize("has_thread", [True, False])
def test_an_exception_in_backward_reaches_its_caller(x, has_thread):
    def cancel(_):
        raise KeyError("on cue")

    doubled = 2 * x.requires_grad_()
    doubled.register_hook(cancel)
    with torch.autograd.set_multithreading_enabled(has_thread), pytest.raises(KeyError, match="on cue"):
        doubled.sum().backward()
    x.sum().backward()


def test_backward_runs_on_another_thread_with_the_callers_stream(x):
    seen = []
    x.requires_grad_().register_hook(lambda _: seen.append((threading.get_ident(), torch.strict.current_stream())))
    stream = torch.Stream(x.device)
    stream.wait_stream(torch.strict.current_stream())
    with stream:
        x.sum().backward()
    stream.synchronize()
    assert seen[0][0] != threading.get_ident()
    assert seen[0][1] is stream


def test_random_numbers_are_the_devices_own(x):
    torch.manual_seed(3)
    cpu_state = torch.get_rng_state()
    state = torch.strict.get_rng_state()
    drawn = torch.rand(8, device=x.device)
    dropped = F.dropout(x)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert not torch.equal(drawn.cpu(), torch.rand(8))
    assert torch.equal(drawn, torch.rand(8, device=x.device, generator=torch.Generator(x.device).manual_seed(3)))
    torch.strict.set_rng_state(state)
    assert torch.equal(drawn, torch.rand(8, device=x.device))
    assert torch.equal(dropped, F.dropout(x))


def test_autocast_follows_cudas_lists(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        product = x @ x.T
        dtypes = [each.dtype for each in (product, product.softmax(-1), product.exp(), product + product)]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]


def test_a_download_arrives_with_the_sync_that_covers_it(x):
    first = x.to("cpu", non_blocking=True)
    event = torch.strict.current_stream().record_event()
    second = torch.empty(4, 8, pin_memory=True).copy_(x + 1, non_blocking=True)
    back = second.to(x.device, non_blocking=True)
    assert first.isnan().all()
    event.synchronize()
    assert first[3, 7] == 31
    assert second.isnan().all()
    assert torch.equal(back, x + 1)
    assert second[3, 7] == 32


def test_the_source_of_an_upload_must_not_change(x):
    source = HOST.pin_memory()
    x.copy_(source, non_blocking=True)
    source.zero_()
    with pytest.raises(RuntimeError, match="pinned memory was changed before its non-blocking upload"):
        torch.accelerator.synchronize()


def test_streams_must_wait_for_each_other(x):
    side = torch.Stream(x.device)
    x[0].add_(1)
    with side:
        x[1:].sum()
        with pytest.raises(RuntimeError, match="race between streams: sum reads memory that add_ writes"):
            x.sum()
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        x.sum()
    with pytest.raises(RuntimeError, match="race between streams: zero_ writes memory that sum reads"):
        x.zero_()
    side.synchronize()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_freeing_what_another_stream_uses_needs_record_stream(x, is_recorded):
    side = torch.Stream(x.device)
    temporary = x + 1
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        temporary.sum()
    if is_recorded:
        temporary.record_stream(side)
    del temporary
    if not is_recorded:
        with pytest.raises(RuntimeError, match="freed while sum used it on another stream"):
            x + 1
    x + 1


def test_later_ops_wait_for_queued_work(x):
    future = Future()
    side = torch.Stream(x.device)
    side.enqueue(future)
    end = side.record_event()
    x + 1
    assert not end.query()
    torch.accelerator.current_stream().wait_event(end)
    threading.Timer(0.05, future.set_result, [None]).start()
    x + 1
    assert future.done()
    assert end.query()


def capture(work, pool=None):
    graph = torch.strict.CUDAGraph()
    with torch.strict.graph(graph, pool=pool):
        output = work()
    return graph, output


def test_a_graph_replays_on_the_same_memory_with_the_captured_scalars(x):
    factor = torch.tensor(2.0)
    staged = torch.zeros(8, pin_memory=True)
    with strict.counting() as counts:
        graph, output = capture(lambda: (x.add_(staged.to(x.device, non_blocking=True)) * factor).argmax(-1) + x[:, 0])
    assert counts.launches == 0
    assert output.isnan().all()
    assert x[0, 0] == 0
    factor.fill_(-1)
    staged.fill_(1)
    with strict.counting() as counts:
        graph.replay()
        graph.replay()
    assert (counts.graph_launches, counts.launches, counts.syncs) == (2, 0, 0)
    assert output.tolist() == [9, 17, 25, 33]


@pytest.mark.parametrize("name", ["item", "upload", "pageable upload", "mask", "number at indices"])
def test_capture_refuses_syncs(x, name):
    with pytest.raises(RuntimeError, match="operation not permitted when stream is capturing"):
        capture(lambda: COUNTS[name][0](x))


def test_a_graph_does_not_keep_its_inputs_alive(x):
    inputs = [x + 1]
    graph, _ = capture(lambda: inputs[0].sum())
    inputs[0] = x + 2
    with pytest.raises(RuntimeError, match="stale pointer: the graph's sum uses a tensor that was freed"):
        graph.replay()


def test_graphs_in_one_pool_overwrite_the_outputs_of_later_ones(x):
    first, _ = capture(lambda: (x + 1).sum())
    second, output = capture(x.sum, first.pool())
    second.replay()
    assert output == 496
    first.replay()
    assert output.isnan()


def test_shapes_only_counts_at_real_sizes(device):
    with strict.shapes_only(), strict.counting() as counts:
        weight = torch.empty(100_000, 50_000, device=device, requires_grad=True)
        loss = F.linear(torch.ones(2, 50_000, device=device), weight).square().sum()
        loss.backward()
        assert torch.accelerator.memory_allocated() > 40e9
        assert loss.item() == 1
        torch._foreach_mul_([weight.grad], 2.0)
    assert counts.kernels["mm"] == 2
    assert counts.launches == counts.kernels.total() + 238


def test_spawned_children_get_the_device_and_forked_ones_cannot_use_it(device):
    program = """if True:
        import os, torch
        print(torch.ones(1, device="strict:2").device, torch.strict.get_device_capability(), flush=True)
        if os.fork():
            os.wait()
        else:
            torch.ones(1, device="strict")
    """
    with strict.configured(capability=(8, 6)):
        environment = os.environ | strict.environment(num_devices=3)
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "strict:2 (8, 6)\n"
    assert "Cannot re-initialize CUDA in forked subprocess" in done.stderr


def test_train_generate_and_eval_run_on_it(chats, tmp_path):
    def atoll(verb, *flags):
        return json.loads(Process([verb, "--json", *flags], tmp_path / verb).wait().output)

    run = tmp_path / "run"
    atoll("train", "--model", "tiny", "--data", chats, "--steps", 2, "--batch", 9, "--out", run)
    assert "in bfloat16 on strict:0" in (tmp_path / "train.err").read_text()
    first, second = column(run)
    assert atoll("eval", "--model", run / "model", "--data", chats)["loss"] < second < first
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Say 3"}\n')
    flags = "--prompts", tmp_path / "prompts.jsonl", "--max-tokens", 4, "--ignore-eos"
    (output,) = atoll("generate", "--model", run / "model", *flags)["outputs"]
    assert len(output["token_ids"]) == 4


def test_a_result_that_torch_resizes_is_harmless_without_arithmetic(device):
    with strict.shapes_only(min_elements=64):
        assert torch.empty(1000, device=device).abs().cpu().tolist() == [1.0] * 1000
