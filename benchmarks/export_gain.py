"""The share of a fine-tune's gain in held-out loss that survives a 4-bit export.

    python benchmarks/export_gain.py PATH/TO/e2e_devset.csv

SmolLM2-135M-Instruct is fine-tuned briefly on the E2E data set: with QLoRA, with LoRA, or in full. Each run is exported
with `--quantize int4`, and by merging and rounding to Q4_0 without calibration, as llama-quantize does. The losses are
those of the export's own check.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import atoll

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS: dict[str, dict[str, Any]] = {
    "qlora": {"lora": 16, "lr": 5e-4, "quantize": "int4"},
    "lora": {"lora": 16, "lr": 5e-4},
    "full": {"lr": 5e-5},
}
EXPORTS: dict[str, dict[str, Any]] = {
    "rounded": {"quantize": "q4_0", "calibrate": "none"},
    "int4": {"quantize": "int4"},
    "adapter": {"adapter": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a CSV file with the columns mr and ref")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--exports", nargs="+", choices=EXPORTS, default=list(EXPORTS))
    parser.add_argument("--gguf", help="a quantized base for QLoRA, in place of quantizing the model")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--check-tokens", type=int, default=8192, help="held-out tokens, with their prompts")
    parser.add_argument("--calibrate-tokens", type=int, help="by default, the export's own default")
    parser.add_argument("--work", type=Path, help="a folder that keeps the runs for the next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.runs:
            options = {"model": MODEL, **RUNS[name]}
            if name == "qlora" and args.gguf:
                options |= {"model": args.gguf, "quantize": None}
            run = (args.work or Path(scratch)) / name
            if not (run / "model").exists():
                data = {"data": args.data, "columns": "prompt=mr,completion=ref", "holdout": 0.1}
                atoll.train(**options, **data, steps=args.steps, out=run, eval_rows=4)
            for kind in args.exports:
                if kind != "adapter" or name == "qlora":
                    measure(run, kind, Path(scratch) / "model.gguf", args)


def measure(run: Path, kind: str, out: Path, args: argparse.Namespace) -> None:
    options = EXPORTS[kind] | ({"calibrate_tokens": args.calibrate_tokens} if kind == "int4" else {})
    start = time.perf_counter()
    result = atoll.export(run, format="gguf", out=out, check_tokens=args.check_tokens, **options)
    print(
        f"{run.name:6} {kind:8} {result['bytes'] / 1e6:5.1f} MB  {time.perf_counter() - start:4.0f} s  "
        "loss {base_loss:.4f} base, {trained_loss:.4f} trained, {exported_loss:.4f} exported, on {tokens} tokens  "
        "KL {kl:.4f}  gain kept {gain_kept:.1%}".format(**result["check"]),
        flush=True,
    )


if __name__ == "__main__":
    main()
