"""The C kernels from clang, without OpenMP, and for 64-bit Arm under qemu, against the formulas in float64.

`.ci/run` installs the tools, and sets REQUIRE_CROSS_TOOLS so that these tests fail without them.
"""

import copy
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import block_checks
import pytest
import torch
from causal_attention import check_causal_attention
from families import save_model
from kv_pages import assert_quantized, poison, read_back
from platforms.emulated import EmulatedLibrary
from served import PROMPTS, assert_greedy, stock_model, write_prompts

import atoll
from atoll.kernels.base import WeightFormat
from atoll.kernels.cpu import library
from atoll.kernels.cpu.backend import NativeCpuBackend
from atoll.kernels.quantized.block_types import BLOCK_TYPES
from atoll.serving.kv_cache.cache import KVCache
from atoll.serving.runner.batch import ForwardBatch, SequenceSpan
from atoll.serving.runner.stored_weight import StoredWeight

pytestmark = pytest.mark.slow

ARM_GCC = "aarch64-linux-gnu-gcc"
ARM_TOOLS = (ARM_GCC, "aarch64-linux-gnu-objdump", "qemu-aarch64")


class Build(NamedTuple):
    compiler: str
    target: str = ""
    emulated_cpu: str | None = None

    def command(self):
        require(self.compiler.split()[0], *(ARM_TOOLS if self.emulated_cpu else ()))
        return library.compile_command(self.compiler, self.target)


BUILDS = {
    "clang": Build("clang"),
    "arm-gcc-sdot": Build(ARM_GCC, "-mcpu=neoverse-n1", "neoverse-n1"),
    "arm-clang-sdot": Build("clang --target=aarch64-linux-gnu", "-mcpu=apple-m1", "max"),
    "arm-gcc-plain-no-openmp": Build(ARM_GCC, "-mcpu=cortex-a53 -fno-openmp", "cortex-a53"),
}


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        reason = f"It needs {', '.join(missing)}. .ci/run names Debian's packages."
        if os.environ.get("REQUIRE_CROSS_TOOLS"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="module")
def call_server(tmp_path_factory):
    program = tmp_path_factory.mktemp("arm") / "call_server"
    subprocess.run([ARM_GCC, Path(__file__).with_name("call_server.c"), "-o", program], check=True)
    return program


def emulate(build, path, request):
    emulator = ["qemu-aarch64", "-cpu", build.emulated_cpu, "-L", "/usr/aarch64-linux-gnu"]
    return EmulatedLibrary([*emulator, request.getfixturevalue("call_server"), path])


@pytest.fixture(scope="module", params=BUILDS)
def native(request):
    build = BUILDS[request.param]
    path = library.build(build.command())
    if not build.emulated_cpu:
        yield library.NativeLibrary(path)
        return
    emulated = emulate(build, path, request)
    yield emulated
    emulated.close()


@pytest.fixture
def backend(native, monkeypatch):
    if isinstance(native, EmulatedLibrary):
        native.watch(monkeypatch)
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield NativeCpuBackend(torch.device("cpu"), torch.float32, native)
    torch.set_num_threads(1)


def linear_of(backend, weight, bias=None, is_int8=False):
    return backend.inference_linear(StoredWeight(weight), bias, WeightFormat(is_int8), backend.zeros)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8"])
def test_matmuls_of_every_tile_height(backend, kind):
    for num_outputs, num_inputs in ((1, 1), (37, 200)):
        weight = torch.randn(num_outputs, num_inputs).to(torch.bfloat16 if kind == "bfloat16" else torch.float32)
        bias = torch.randn(num_outputs)
        x = torch.randn(29, num_inputs)
        linear = linear_of(backend, weight, bias, is_int8=kind == "int8")
        result = linear(x)
        error = (result - (x.double() @ weight.double().T + bias)).abs().max()
        assert error < (0.05 if kind == "int8" else 1e-5) * num_inputs**0.5
        for rows in range(1, 13):
            torch.set_num_threads(1 + rows % 2)
            assert torch.equal(linear(x[:rows]), result[:rows])


def test_quantized_weights_of_each_block_type(backend):
    for name in BLOCK_TYPES:
        block_checks.check_block_type(backend, name)
    for name in block_checks.WIDTHS_OF_CODES:
        block_checks.check_largest_sums(backend, name)
    block_checks.check_bfloat16(backend)


@pytest.mark.parametrize("values", [[127], [-127, 127], range(-127, 128)], ids=["largest", "both-signs", "all"])
def test_int8_sums_whole_numbers_exactly(backend, values):
    weight, x = (torch.tensor(values).float()[torch.randint(len(values), (rows, 200))] for rows in (40, 7))
    # Every scale is then 1.
    weight[:, ::64] = 127
    x[:, ::64] = -127
    assert torch.equal(linear_of(backend, weight, is_int8=True)(x).double(), x.double() @ weight.double().T)


@pytest.mark.parametrize(
    ("window", "softcap", "cache_dtype"),
    [(None, None, "auto"), (21, 1.5, "auto"), (21, None, "bfloat16"), (None, 1.5, "int8"), (None, None, "int4")],
)
def test_paged_attention_in_prefill_and_with_a_shared_prefix(backend, window, softcap, cache_dtype):
    length = 150
    query, key, value = tensors = [torch.randn(length, *shape) for shape in ((6, 24), (2, 24), (2, 40))]
    cache = KVCache(backend, keep_key_means=False, dtype_name=cache_dtype)
    cache.layer(0, key, value)
    cache.resize(11)
    poison(cache.layers[0])
    shared = [7, 2, 9, 0, 4, 8, 1, 6, 3]

    def formula(num_tokens):
        stored = read_back(cache.layers[0], [*shared, 5], key[:num_tokens], value[:num_tokens])
        assert_quantized(stored, key[:num_tokens], value[:num_tokens], cache_dtype)
        keys, values = (each.repeat_interleave(3, 1) for each in stored)
        scores = torch.einsum("qhd,khd->hqk", query[:num_tokens].double(), keys) * 0.3
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        visible = torch.ones(num_tokens, num_tokens, dtype=torch.bool).tril().triu(1 - (window or length))
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, values).flatten(1).float()

    def check(*spans):
        rows = [row for span in spans for row in range(span.start, span.start + span.count)]
        batch = ForwardBatch(list(spans), share_prefixes=True)
        result = backend.paged_attention(batch, cache.layer)(*(each[rows] for each in tensors), window, 0.3, softcap)
        torch.testing.assert_close(result, formula(max(rows) + 1)[rows], rtol=0, atol=2e-5)
        return batch

    check(SequenceSpan(0, 149, [*shared, 5]))
    assert check(SequenceSpan(149, 1, [*shared, 5]), SequenceSpan(144, 1, [*shared, 10])).shared_prefixes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "qwen3")


def test_whole_blocks_generate_what_the_stock_model_does_in_float64(backend, native, model, tmp_path, monkeypatch):
    called = []
    call = native.call
    monkeypatch.setattr(native, "call", lambda name, *arguments: (called.append(name), call(name, *arguments)))
    monkeypatch.setattr(library, "load", lambda: native)
    # The emulator is sent every slab that a call points into.
    monkeypatch.setattr("atoll.serving.runner.window._SLAB_BYTES", 1 << 16)
    prompts = PROMPTS[3:6]
    options = {"max_tokens": 8, "ignore_eos": True, "cache_tokens": 128, "dtype": "float32", "threads": 2}
    result = atoll.generate(model=model, prompts=write_prompts(tmp_path / "prompts.jsonl", prompts), **options)
    assert "sublayers" in called
    in_float64 = copy.deepcopy(stock_model(model)).double()
    for prompt, output in zip(prompts, result["outputs"], strict=True):
        assert_greedy(in_float64, prompt, output["token_ids"])


@pytest.mark.parametrize("name", ["clang", "arm-gcc-sdot", "arm-clang-sdot"])
def test_trainings_attention(name, request, monkeypatch):
    build = BUILDS[name]
    path = library.build(build.command(), "causal_attention.c")
    if build.emulated_cpu:
        native = emulate(build, path, request)
        request.addfinalizer(native.close)
        native.watch(monkeypatch)
    else:
        native = library.Library(path)
    check_causal_attention(native, [1, 70, 13], 2, 64)


@pytest.mark.parametrize("name", [name for name in BUILDS if name.startswith("arm")])
def test_dot_product_instructions_are_there_if_the_cpu_has_them(name):
    path = library.build(BUILDS[name].command())
    listing = subprocess.run([ARM_TOOLS[1], "-d", path], capture_output=True, check=True, text=True).stdout
    assert ("\tsdot\t" in listing) == name.endswith("sdot")
    assert "\tfmla\tv" in listing
    assert ("GOMP_parallel" in listing) == (name == "arm-gcc-sdot")


def test_apples_clang_gets_only_flags_that_it_takes_and_has_the_dot_product():
    require("clang")
    command = library.compile_command("clang --target=arm64-apple-macos12")
    assert [flag for flag in command if flag.startswith(("-fopenmp", "-m"))] == []
    macros = subprocess.run([*command, "-E", "-dM", "-"], input="", capture_output=True, check=True, text=True).stdout
    assert "__ARM_FEATURE_DOTPROD" in macros


def test_gcc_without_openmp_gets_posix_threads():
    require(ARM_GCC)
    assert "-fopenmp" in library.compile_command(ARM_GCC)
    assert "-fopenmp" not in library.compile_command(f"{ARM_GCC} -nostdinc")


@pytest.mark.parametrize("native", ["clang"], indirect=True)
def test_the_pool_serves_several_callers_at_once(backend):
    linear = linear_of(backend, torch.randn(300, 100))
    x = torch.randn(5, 100)
    wanted = linear(x)

    def repeat(threads):
        torch.set_num_threads(threads)
        return all(torch.equal(linear(x), wanted) for _ in range(20))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(repeat, [2, 3, 4]))


_FORKING_PROGRAM = """
import ctypes, os, sys
kernels = ctypes.CDLL(sys.argv[1])
def count_threads_after_a_call():
    kernels.pack(None, None, *map(ctypes.c_int64, (0, 0, 3)))
    print(len(os.listdir("/proc/self/task")), flush=True)
count_threads_after_a_call()
count_threads_after_a_call()
if os.fork():
    os.wait()
else:
    count_threads_after_a_call()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It counts threads in /proc.")
def test_the_pool_keeps_its_threads_and_a_fork_gets_new_ones():
    command = [sys.executable, "-S", "-c", _FORKING_PROGRAM, library.build(BUILDS["clang"].command())]
    assert subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.split() == [b"3"] * 3
