"""The verbs of the `atoll` command, as `--help` introduces them."""

from typing import NamedTuple


class Verb(NamedTuple):
    summary: str
    example: str
    common: tuple[str, ...] = ()
    """The options that `--help` lists first."""


VERBS = {
    "train": Verb(
        "Train or fine-tune a model. Run it again with the same --out to resume.",
        "--model Qwen/Qwen3-0.6B --data chats.jsonl --lora 16 --holdout 0.05 --out runs/chat",
        ("model", "data", "out", "epochs", "steps", "batch", "lr", "lora", "seq_len", "eval_data", "holdout", "memory"),
    ),
    "rl": Verb(
        "Train a model against a reward function with GRPO, in one process or with rollout workers.",
        "--model Qwen/Qwen3-0.6B --data problems.jsonl --reward numeric --steps 100 --out runs/math",
        ("model", "data", "reward", "out", "steps", "batch", "group_size", "max_tokens", "lr", "lora"),
    ),
    "data": Verb(
        "Show how data is read and what training will need, or filter and deduplicate it.",
        "--model Qwen/Qwen3-0.6B --data table.csv --columns prompt=question,completion=reply",
        ("model", "data", "columns", "seq_len", "chat_template", "lora", "dedup", "filter", "out"),
    ),
    "eval": Verb(
        "Compute a model's mean loss per loss token.",
        "--model runs/chat/model --data test.jsonl",
        ("model", "data", "columns"),
    ),
    "export": Verb(
        "Write a run or a model for transformers, llama.cpp or Ollama, and check the result.",
        "runs/chat --format ollama --quantize int4 --out shipped",
        ("out", "format", "quantize", "dtype", "step"),
    ),
    "serve": Verb(
        "Serve a model with OpenAI's API, on one machine or several.",
        "--model runs/chat/model --listen 127.0.0.1:8000",
        ("model", "listen", "name", "context", "quantize", "adapters", "layout"),
    ),
    "generate": Verb(
        "Generate completions for a file of prompts. Run it again with the same --out to resume.",
        "--model runs/chat/model --prompts prompts.jsonl --out completions.jsonl",
        ("model", "prompts", "out", "max_tokens", "temperature", "columns"),
    ),
    "relay": Verb(
        "Forward encrypted connections between machines that are all behind routers.",
        "--listen 0.0.0.0:7800",
        ("listen",),
    ),
    "doctor": Verb("Name the machine or link that slowed or broke a run.", "runs/chat"),
    "probe": Verb(
        "Test machines and links before a run, and recommend settings.",
        "--listen 0.0.0.0:7700 --min-islands 2 --model Qwen/Qwen3-0.6B",
        ("listen", "join", "min_islands", "model"),
    ),
    "plan": Verb(
        "Rank parallel layouts by step time, memory, goodput and cost, without running them.",
        "--model Qwen/Qwen3-8B --hardware h100 --devices 64",
        ("model", "hardware", "devices", "layout", "data", "tokens", "seq_len", "batch", "requests"),
    ),
    "report": Verb("Write an HTML page with a run's recipe, curves, metrics, timings and findings.", "runs/chat"),
}
