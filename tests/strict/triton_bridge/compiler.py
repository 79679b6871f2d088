"""Compiles a launch to machine code with no GPU, and reads the resources that it needs from the binary."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import triton
from triton.compiler import ASTSource

from strict.triton_bridge.interpreter import original_language
from strict.triton_bridge.launch import backend_for

_CACHE = Path(__file__).resolve().parents[3] / ".strict_cache"


@dataclass(frozen=True)
class CompileReport:
    name: str
    architecture: int
    registers: int
    """For each thread."""
    spill_bytes: int
    """Each thread's stack and local memory."""
    shared_bytes: int


def compile_launch(launch, architecture):
    with original_language():
        # Triton has a cache too, but hashes its whole library before it looks there.
        key = triton.__version__, launch.kernel.cache_key, launch.binary, architecture
        path = _CACHE / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"
        if path.exists():
            return CompileReport(**json.loads(path.read_text()))
        report = _compile(launch, architecture)
    _CACHE.mkdir(exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_text(json.dumps(asdict(report)))
    unfinished.replace(path)
    return report


def _compile(launch, architecture):
    backend = backend_for(architecture)
    options, signature, constants, attributes = launch.kernel._pack_args(
        backend, launch.options, launch.constants, launch.specialization, launch.options
    )
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        source = ASTSource(launch.kernel, signature, constants, attributes)
        compiled = triton.compile(source, target=backend.target, options=vars(options))
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing)}
    spill_bytes = used["STACK"] + used["LOCAL"]
    return CompileReport(launch.name, architecture, used["REG"], spill_bytes, compiled.metadata.shared)
