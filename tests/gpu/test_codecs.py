"""Codecs on a GPU: the CPU's wire format, in few launches, with no wait for each chunk and in bounded memory."""

import pytest
import strict
import torch

from atoll.codecs import dense, sparse
from atoll.codecs.dense import DENSE, Int4, Int8, LogByte
from atoll.core.device import device_kind
from atoll.core.flat_index import FlatIndex
from atoll.core.memory_model import CODEC_BYTES
from atoll.kernels.cuda.checks import KernelChecks
from atoll.sync.base import Replica
from atoll.sync.presets import PRESETS

KINDS = [*DENSE.values(), Int4, LogByte]
LAYOUT = FlatIndex({"tiled": (192, 128), "runs": (100, 90), "stack": (2, 64, 80), "bias": (50,)})
CPU = torch.device("cpu")
BILLION = 10**9
GPUS = {"sm_90": {}, "sm_75": {"capability": (7, 5)}, "mps": {"kind": "mps"}}


def normal(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def decoded(codec, payload, size):
    target = torch.ones(size, device=payload.device)
    codec.decode([payload, payload]).add_to(target, [1.5, -0.5])
    return target.cpu() - 1


def assert_islands_can_mix(make_codec, values, device):
    """A device's sums and logarithms may round otherwise, and so move a few values to the next code."""
    expected = decoded(make_codec(CPU), make_codec(CPU).encode(values), len(values))
    payload = make_codec(device).encode(values.to(device))
    on_cpu = decoded(make_codec(CPU), payload.cpu(), len(values))
    torch.testing.assert_close(decoded(make_codec(device), payload, len(values)), on_cpu, rtol=1e-4, atol=1e-4)
    assert (on_cpu - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_batches_of_chunks_keep_the_wire_format(kind, device, monkeypatch):
    monkeypatch.setattr(dense, "CODEC_BYTES", 2 * kind.temporary_bytes * dense._CHUNK)
    values = normal(3 * dense._CHUNK + 1000)
    assert_islands_can_mix(lambda _: kind(len(values)), values, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_gives_the_cpus_bytes_and_passes_infinity_on(dtype, device):
    values = (normal(dense._CHUNK + 300) * torch.logspace(-20, 20, dense._CHUNK + 300)).to(dtype)
    codec = Int8(len(values))
    assert torch.equal(codec.encode(values.to(device)).cpu(), codec.encode(values))
    values[-1] = torch.inf
    target = torch.zeros_like(values, device=device)
    codec.decode([codec.encode(values.to(device))]).add_to(target, [1.0])
    assert target.isfinite().tolist() == [True] * (dense._CHUNK + 256) + [False] * 44


@pytest.mark.parametrize("gpu", ["own", pytest.param("mps", marks=pytest.mark.strict_only)])
@pytest.mark.parametrize("preset", ["lowrank", "sparseloco", "cellm", "streaming", "byte"])
def test_presets_keep_the_wire_format(preset, gpu, device, monkeypatch):
    monkeypatch.setattr(sparse, "_BATCH_VALUES", 8192)
    with strict.configured(**GPUS.get(gpu, {})):
        assert_islands_can_mix(lambda where: PRESETS[preset].make_codec(LAYOUT, where), normal(LAYOUT.size), device)


@pytest.mark.strict_only
def test_powersgd_on_mps_keeps_the_cpus_bases(device):
    def two_steps(where):
        replica = Replica(LAYOUT, torch.zeros(LAYOUT.size, device=where), normal(LAYOUT.size).to(where), {})
        policy = PRESETS["powersgd"].make_policy(replica, None)
        for step in (1, 2):
            policy.merge(step, [policy.send(step, [])], 0)
        return [tensor.cpu() for tensor in (replica.gradients, *policy.common_state().values())]

    with strict.configured(kind="mps"):
        torch.testing.assert_close(two_steps(device), two_steps(CPU), rtol=1e-3, atol=1e-4)


def count_exchange(make_codec, size, device):
    """The counts of encoding and of decoding, and the peak memory of their temporaries."""
    is_cuda = device_kind(device) == "cuda"
    small = make_codec(5000)
    decoded(small, small.encode(torch.ones(5000, device=device)), 5000)  # Kernels are checked at their first use.
    codec = make_codec(size)
    with strict.shapes_only():
        values = torch.empty(size, device=device)
        if is_cuda:  # MPS keeps no peak.
            torch.accelerator.reset_peak_memory_stats()
        with strict.counting() as encoding:
            payload = codec.encode(values)
        with strict.counting() as decoding:
            codec.decode([payload]).add_to(values, [1.0])
        temporaries = torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated() if is_cuda else 0
    return encoding, decoding, temporaries


@pytest.mark.strict_only
@pytest.mark.parametrize(("gpu", "ceiling"), [("sm_90", 1), ("sm_75", 300), ("mps", 300)])
def test_int8_launches_per_billion_values(gpu, ceiling, device):
    with strict.configured(**GPUS[gpu]):
        encoding, decoding, _ = count_exchange(Int8, BILLION, device)
    print(f"int8 on {gpu}: {encoding.launches} launches to encode a billion values, {decoding.launches} to decode")
    assert 0 < encoding.launches <= ceiling and 0 < decoding.launches <= ceiling


@pytest.mark.strict_only
@pytest.mark.parametrize("kind", KINDS)
def test_dense_codecs_never_wait_and_stay_within_the_planned_memory(kind, device):
    with strict.configured(capability=(7, 5)):
        encoding, decoding, temporaries = count_exchange(kind, 2**26 + 1000, device)
    assert encoding.syncs == decoding.syncs == 0
    assert temporaries <= CODEC_BYTES


@pytest.mark.strict_only
def test_top_k_never_waits_and_stays_within_the_planned_memory(device):
    def make_codec(size):
        return PRESETS["sparseloco"].make_codec(FlatIndex({"embedding": (size // 8, 8)}), device)

    encoding, decoding, temporaries = count_exchange(make_codec, 2**26, device)
    assert encoding.syncs == decoding.syncs == 0
    assert temporaries <= CODEC_BYTES


@pytest.mark.strict_only
def test_a_faulty_int8_kernel_is_not_used(device, monkeypatch, capsys):
    from atoll.kernels.cuda import int8_codec

    monkeypatch.setattr(KernelChecks, "verdicts", {})
    encode = int8_codec.encode
    monkeypatch.setattr(int8_codec, "encode", lambda values, *rest: encode(values * 1.01, *rest))
    values = normal(1000)
    assert torch.equal(Int8(1000).encode(values.to(device)).cpu(), Int8(1000).encode(values))
    assert "int8_encode" in capsys.readouterr().err


@pytest.mark.strict_only
def test_the_int8_kernels_are_one_binary_for_any_size_and_do_not_spill(device):
    from atoll.kernels.cuda import int8_codec

    with strict.triton_launches() as launches, strict.shapes_only():
        for size, offset in ((1, 0), (4096, 1), (2**32, 0)):
            values = torch.zeros(offset + size, device=device)[offset:]
            payload = torch.empty(Int8(size).num_bytes, dtype=torch.uint8, device=device)
            int8_codec.encode(values, payload, dense.BLOCK, dense._CHUNK // dense.BLOCK)
            int8_codec.add_decoded(values, payload, 1, dense.BLOCK, dense._CHUNK // dense.BLOCK)
    assert len({launch.binary for launch in launches}) == 2
    assert [report.spill_bytes for report in strict.compile_launches(launches)] == [0] * 4
