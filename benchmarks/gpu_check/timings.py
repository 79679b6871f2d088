"""Times each workload that the GPU has room for, and puts the figures into rows."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Record

from gpu_check.findings import Row
from gpu_check.jobs import JobFailed, Jobs, OutOfTime
from gpu_check.packages import installed
from gpu_check.workloads import GB, Decoding, Shape, Training

_OUT_OF_TIME = "out of time. --minutes allows more"


class Timings:
    def __init__(self, jobs: Jobs, gpu: Record, scratch: Path) -> None:
        self._jobs = jobs
        self._gpu = gpu
        self._scratch = scratch
        self._models: dict[Shape, Path] = {}

    def rows(self, work: Training | Decoding) -> Iterator[Row]:
        if obstacle := self._obstacle(work):
            yield Row(work.name, "not run", obstacle)
            return
        try:
            yield from self._training(work) if isinstance(work, Training) else self._decoding(work)
        except JobFailed as error:
            yield Row(work.name, "FAILED", str(error))
        except OutOfTime:
            yield Row(work.name, "not run", _OUT_OF_TIME)

    def _obstacle(self, work: Training | Decoding) -> str | None:
        needed_bytes = work.needed_bytes(self._gpu["itemsize"])
        if needed_bytes > self._gpu["free_bytes"]:
            return f"it needs {needed_bytes / GB:.0f} GB of GPU memory"
        file_bytes = 2 * work.shape.parameters
        if work.shape not in self._models and 1.2 * file_bytes > shutil.disk_usage(self._scratch).free:
            return f"it needs {1.2 * file_bytes / GB:.0f} GB of disk in {self._scratch.parent}. TMPDIR names another"
        return None

    def _model(self, shape: Shape) -> Path:
        if shape not in self._models:
            folder = self._scratch / shape.name
            self._jobs.run(f"draw {shape.name}", "gpu_check.measure:draw_model", shape, folder)
            self._models[shape] = folder
        return self._models[shape]

    def _training(self, work: Training) -> Iterator[Row]:
        model = self._model(work.shape)
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            arguments = work, model, Path(name)
            self._jobs.run(f"{work.name}, samples", "gpu_check.measure:write_samples", *arguments)
            ours = self._jobs.run(work.name, "gpu_check.measure:time_training", *arguments)
            yield Row(work.name, "ok", _speed(ours))
            peer = "transformers and peft" if work.lora else "transformers"
            yield self._peer(f"{work.name}, {peer}", ours, *arguments, False)
            check = f"{work.name}, {peer} with Liger"
            if self._gpu["kind"] != "cuda":
                yield Row(check, "not run", "Liger needs CUDA")
            elif not installed("liger-kernel"):
                yield Row(check, "not run", "liger-kernel is not installed")
            else:
                yield self._peer(check, ours, *arguments, True)

    def _peer(self, check: str, ours: Record, *arguments: object) -> Row:
        """A peer's failure is none of atoll's."""
        try:
            theirs = self._jobs.run(check, "peers.gpu_sft:time_training", *arguments)
        except JobFailed as error:
            return Row(check, "not run", f"the peer failed: {error}")
        except OutOfTime:
            return Row(check, "not run", _OUT_OF_TIME)
        ratio = ours["tokens_per_s"] / theirs["tokens_per_s"]
        return Row(check, "ok", f"{_speed(theirs)}; atoll is {ratio:.2f} times as fast")

    def _decoding(self, work: Decoding) -> Iterator[Row]:
        result = self._jobs.run(work.name, "gpu_check.measure:time_decoding", work, self._model(work.shape))
        mean_length = work.prompt_tokens + work.new_tokens / 2
        for count, tokens_per_s in zip(work.requests, result["tokens_per_s"], strict=True):
            values_per_pass = work.shape.matmul_parameters + count * mean_length * work.shape.kv_values_per_token
            share = values_per_pass * result["itemsize"] * tokens_per_s / count / self._gpu["bytes_per_s"]
            detail = f"{tokens_per_s:,.0f} tokens/s, {share:.0%} of the memory bandwidth"
            yield Row(f"{work.name}, {count} at once", "ok", detail)


def _speed(result: Record) -> str:
    how = f" ({result['how']})" if result["how"] else ""
    return f"{result['tokens_per_s']:,.0f} tokens/s in {result['peak_bytes'] / GB:.1f} GB{how}"
