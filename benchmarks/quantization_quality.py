"""Perplexity and KL divergence of quantized models, all by the same fp32 arithmetic on their dequantized weights.

They are scored on all tokens of `--windows` windows of `--text`, spread evenly over it. With `--llama-cpp`, that makes
an importance matrix from the same calibration text, and quantizes `--float-gguf` with it.
"""

import argparse
import math
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from harness import print_table
from torch import Tensor

from atoll.calibration.divergence import divergences
from atoll.calibration.folder import quantized_as
from atoll.calibration.target import QuantizationTarget
from atoll.calibration.text import calibration_text
from atoll.chat.template import leading_ids
from atoll.config.options import size_bytes
from atoll.config.sections import QuantizationOptions
from atoll.core.device import pick_device, reuse_buffers, use_threads
from atoll.models.loading import source
from atoll.models.loading.weights import stored_tensors

STAGES = {
    "q4_0": "Q4_0 with searched scales, --calibrate none",
    "rounded": "mixed types, --calibrate none",
    "untuned": "calibrated, without tuning",
    "tuned": "calibrated and tuned",
    "default": "--quantize int4",
}


def windows_of(arguments: argparse.Namespace, folder: Path) -> list[Tensor]:
    tokenizer = source.load_tokenizer(folder)
    leading = torch.tensor(leading_ids(tokenizer), dtype=torch.long)
    ids = torch.tensor(tokenizer.encode(arguments.text.read_text("utf-8"), add_special_tokens=False))
    windows = ids.split(arguments.window_tokens - len(leading))
    step = max(len(windows) // arguments.windows, 1)
    return [torch.cat([leading, window]) for window in windows[::step][: arguments.windows]]


def our_models(arguments: argparse.Namespace, folder: Path, options: QuantizationOptions) -> Iterator[tuple[str, Path]]:
    mixed = QuantizationTarget(max_bytes=size_bytes(arguments.size))
    plain = replace(options, calibrate="none", calibrate_tokens=None)
    settings = {
        "q4_0": (plain, QuantizationTarget("q4_0")),
        "rounded": (plain, mixed),
        "untuned": (options, replace(mixed, tunes=False)),
        "tuned": (options, replace(mixed, tunes=True)),
        "default": (options, mixed),
    }
    for stage in arguments.only:
        started = time.monotonic()
        made = quantized_as(folder, *settings[stage], partial(print, flush=True), device=pick_device(arguments.device))
        yield f"{STAGES[stage]} ({time.monotonic() - started:.0f} s)", made


def with_imatrix(arguments: argparse.Namespace, folder: Path, options: QuantizationOptions, scratch: Path) -> Path:
    tokenizer = source.load_tokenizer(folder)
    text = scratch / "calibration.txt"
    sequences = calibration_text(folder, options, arguments.imatrix_tokens)
    text.write_text("\n".join(tokenizer.decode(ids) for ids in sequences), encoding="utf-8")
    imatrix = scratch / "imatrix.gguf"
    out = arguments.keep_gguf or scratch / "quantized.gguf"
    threads = str(torch.get_num_threads())
    reading = ["-m", arguments.float_gguf, "-f", text, "-c", "512", "--no-ppl", "--parse-special"]
    for command in (
        [arguments.llama_cpp / "llama-imatrix", *reading, "-t", threads, "-o", imatrix],
        [arguments.llama_cpp / "llama-quantize", "--imatrix", imatrix, arguments.float_gguf, out, "Q4_K_M", threads],
    ):
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            raise SystemExit(f"{command[0]} failed:\n{result.stderr[-3000:]}")
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the unquantized model")
    parser.add_argument("text", type=Path, help="held-out text")
    parser.add_argument("--calibrate", help="calibration text; by default the built-in text")
    parser.add_argument("--calibrate-tokens", type=int)
    parser.add_argument("--size", help="bytes of our mixed weights, as --quantize-size")
    parser.add_argument("--only", nargs="*", choices=STAGES, default=["default"], help="our models to make")
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="files to score too")
    parser.add_argument("--llama-cpp", type=Path, help="folder with llama-imatrix and llama-quantize")
    parser.add_argument("--float-gguf", type=Path, help="the model as an unquantized GGUF, for --llama-cpp")
    parser.add_argument("--keep-gguf", type=Path, help="where llama.cpp writes its file, to give it to --gguf later")
    parser.add_argument("--imatrix-tokens", type=int, default=24_576)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    if bool(arguments.llama_cpp) != bool(arguments.float_gguf):
        parser.error("give --llama-cpp and --float-gguf together")
    source.quiet_libraries()
    use_threads(arguments.threads)
    reuse_buffers()
    folder = source.resolve(arguments.model)
    options = QuantizationOptions(calibrate=arguments.calibrate, calibrate_tokens=arguments.calibrate_tokens)

    with tempfile.TemporaryDirectory() as scratch:
        models = dict(our_models(arguments, folder, options))
        models |= {path.name: source.resolve(str(path)) for path in arguments.gguf}
        if arguments.llama_cpp:
            path = with_imatrix(arguments, folder, options, Path(scratch))
            models["llama.cpp Q4_K_M with an importance matrix"] = source.resolve(str(path))
        results = divergences(folder, models.values(), windows_of(arguments, folder), pick_device(arguments.device))
        rows = []
        for (name, model), result in zip(models.items(), results, strict=True):
            megabytes = sum(tensor.nbytes for tensor in stored_tensors(model).values()) / 1e6
            ratio = math.exp(result.loss - result.reference_loss)
            rows.append([name, f"{megabytes:.1f}", f"{ratio:.3f}x", f"{result.kl:.4f}", f"{result.top1_agreement:.1%}"])
            print(*rows[-1], flush=True)
    print_table(["model", "MB of tensors", "perplexity over fp32", "KL divergence", "same likeliest token"], rows)
    print(f"{result.num_tokens:,} tokens. The unquantized model's perplexity is {math.exp(result.reference_loss):.2f}.")


if __name__ == "__main__":
    main()
