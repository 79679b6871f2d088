"""The options of `serve` and `generate`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass
from tyro.conf import DisallowNone

from atoll.config.options import STRICT, Count, Listed, NotNegative, Positive, Size, Text, flag, size_bytes
from atoll.core.errors import UserError

SHARED = ("dtype", "quantize", "seed", "context", "top_pages", "ttft", "tpot", "failure_timeout")
"""What a joiner takes from the server."""
_Few = Annotated[int, Field(gt=0, le=4096)]
_Tokens = Annotated[int, Field(gt=0, le=2**30)]


@dataclass(frozen=True, kw_only=True, config=STRICT)
class EngineConfig:
    changes: ClassVar[bool] = False

    model: Text | None = None
    """A hub name, a folder, a run or a peft adapter."""
    base: Text | None = None
    """The base model of an adapter that --model names. By default, the one in its adapter_config.json."""
    chat_template: Text | None = None
    """A chat template to use in place of the model's: a Jinja file, or another model's name or folder."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is bfloat16 where the device has it natively."""
    quantize: Literal["int8"] | None = None
    """Round the weights to one byte each, as they load. It changes the result."""
    kernels: Literal["auto", "native", "torch"] = "auto"
    """auto uses atoll's own on a CPU, if a C compiler is there to build them."""
    threads: _Few | None = None
    """For each process. By default the cores are shared out."""
    memory: Size | None = None
    """A ceiling on each process's resident memory, such as 1200MB. Weights that do not fit are read from disk."""
    max_tokens: _Tokens | None = None
    """The most new tokens, where a request does not say. For generate, 256 by default."""
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    """Where a request does not say. 0 takes the likeliest token."""
    override_generation_config: Text | None = None
    """A JSON object whose keys replace those of the model's generation_config.json. A null removes a key."""
    seed: int = 0
    """Decides random weights, and what generate samples."""
    context: _Tokens | None = None
    """The most tokens in a prompt and its answer. By default the model's limit, or what the cache holds."""
    cache_tokens: _Tokens | None = None
    """The size of the cache of keys and values. By default it follows from the context and the memory."""
    batch_tokens: Annotated[int, Field(gt=0, le=2**16)] = 512
    """The most tokens in one forward pass."""
    max_running: _Few = 64
    """The most answers that one replica writes at once."""
    prefix_cache: bool = True
    """Reuse what has been computed for the same opening tokens."""
    shared_attention: bool = True
    """Read a prefix once for all the answers that share it."""
    ttft: Positive | None = None
    """A target for the time to the first token, in seconds. It steers the split between prompts and answers."""
    tpot: Positive | None = None
    """A target for the mean time of each later token."""
    speculate: Annotated[int, Field(gt=0, le=16)] | None = None
    """Guess this many tokens ahead, from the text so far or by --draft-model. The result is the same."""
    draft_model: Text | None = None
    """A smaller model with the same tokenizer, which makes the guesses."""
    top_pages: _Few | None = None
    """Attend only to this many pages of 16 tokens, besides the first and the last few. It changes the result."""
    layout: Annotated[Text, Field(max_length=256)] | None = None
    """Such as dp=2,tp=2: replicas, and how each is divided by tp and pp, or else by cp or ep. auto plans it."""
    hardware: Text | None = None
    """For --layout auto: a preset such as h100, a TOML file, or a probe's JSON. By default this machine."""
    overlap: Literal["auto", "none", "tiles", "halves", "ladder"] = "auto"
    """How tp hides its transfers. auto uses a Ladder model's residuals, or halves with --remote-ranks."""
    stages: Listed | None = None
    """How many blocks each stage of pp gets, such as 10,20."""
    affinity: Text | None = None
    """A file of typical prompts, by whose routing ep places the experts."""
    prefill_workers: _Few | None = None
    """This many of dp's replicas compute prompts only, and hand their cache to the others."""
    failure_timeout: Annotated[float, Field(ge=0.2, le=86400)] = 10.0
    """Seconds of silence after which a worker counts as lost."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""

    @property
    def memory_bytes(self) -> int | None:
        return size_bytes(self.memory)

    @property
    def num_guesses(self) -> int:
        return self.speculate or (4 if self.draft_model else 0)

    @model_validator(mode="after")
    def _check_engine(self) -> "EngineConfig":
        for first, second in (
            ("top_pages", "speculate"),
            ("top_pages", "draft_model"),
            ("draft_model", "prefill_workers"),
        ):
            if getattr(self, first) and getattr(self, second):
                raise UserError(f"{flag(first)} does not work with {flag(second)}. Leave one of them out.")
        return self


@dataclass(frozen=True, kw_only=True, config=STRICT)
class FollowerConfig(EngineConfig):
    """Of an engine whose weights a trainer replaces."""

    changes: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True, config=STRICT)
class GenerateConfig(EngineConfig):
    prompts: Text | None = None
    """A file, folder or glob whose rows have `prompt` or `messages`. Plain text has one prompt on each line."""
    out: Text | None = None
    """A JSONL file for the answers, written as they come. Run again with the same one to resume."""
    columns: Text | None = None
    """Your names for the columns, as in training, such as prompt=mr,completion=ref."""
    chat: DisallowNone[bool | None] = None
    """Put each `prompt` to the model as a user's turn, or with --no-chat have the model continue it.
    By default it is a user's turn if the row also has an answer column, as in training."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample among the likeliest tokens that add up to this."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...], Field(max_length=64)] = ()
    """End an answer before any of these texts."""
    ignore_eos: bool = False
    """Go on to --max-tokens."""
    group: bool = True
    """Run prompts that open alike together."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ServeConfig(EngineConfig):
    listen: Text | None = None
    """HOST:PORT, by default 127.0.0.1:8000. Beyond loopback, clients need ATOLL_API_KEY or a generated key."""
    ssl_certfile: Text | None = None
    """Serve HTTPS with this certificate chain, a PEM file."""
    ssl_keyfile: Text | None = None
    """The PEM private key of --ssl-certfile, unless that file holds it too."""
    name: Annotated[Text, Field(max_length=4096)] | None = None
    """The model's name in requests. By default, what --model says."""
    adapters: tuple[Text, ...] = ()
    """LoRA adapters to offer beside the model, each as NAME=FOLDER."""
    adapter_folders: tuple[Text, ...] = ()
    """Folders below which clients may load LoRA adapters. By default, the working folder."""
    max_requests: Count = 1024
    """More unfinished answers than this are refused with status 429."""
    max_body: Size = "16MB"
    """A larger request is refused with status 413."""
    drain_seconds: Annotated[NotNegative, Field(le=86400)] = 30.0
    """How long answers may go on after SIGTERM."""
    join: Text | None = None
    """HOST:PORT of a server to work for, which sends the model. It takes a vacant rank, or else adds a replica."""
    remote_ranks: _Few | None = None
    """Wait for joiners to fill this many of the ranks of --layout."""
    joiners: bool = False
    """Accept workers that have ATOLL_TOKEN, which must differ from the API keys. --remote-ranks implies it."""
