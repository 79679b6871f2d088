"""The options of `serve` and `generate`."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic.dataclasses import dataclass
from tyro.conf import DisallowNone

from atoll.config import combinations, sections
from atoll.config.options import STRICT, Count, NotNegative, Positive, Seconds, Size, SmallCount, Text
from atoll.config.pool import PoolOptions
from atoll.config.rendezvous import ANY_LOCAL_PORT, fill_in_relay_role
from atoll.config.scopes import FromServer, Scope, options_marked
from atoll.config.sections import LayoutText

DEFAULT_BATCH_TOKENS = 512
"""A backend may choose more."""
_TokenCount = Annotated[int, Field(gt=0, le=2**30)]
_CACHE_DTYPE_SPELLINGS = {
    "auto": (),
    "float32": ("fp32", "f32"),
    "bfloat16": ("bf16",),
    "int8": ("i8", "q8", "q8_0"),
    "int4": ("i4", "q4", "q4_0"),
}


def _as_cache_dtype(value: Any) -> str:
    spelled = str(value).lower().removeprefix("torch.")
    for name, others in _CACHE_DTYPE_SPELLINGS.items():
        if spelled == name or spelled in others:
            return name
    raise ValueError("give auto, float32, bfloat16 for 16 bits, int8 for 8 bits, or int4 for 4 bits")


CacheDtype = Annotated[str, BeforeValidator(_as_cache_dtype)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    title: ClassVar[str] = "Sampling"

    max_tokens: _TokenCount | None = None
    """Maximum number of new tokens, where a request gives none. By default the model's own limit, or else 256 in
    generate."""
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    """Sampling temperature, where a request gives none. 0 is greedy decoding, and the default in generate."""
    override_generation_config: Text | None = None
    """JSON object whose keys replace those of the model's generation_config.json. A null removes a key."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SchedulerOptions:
    title: ClassVar[str] = "Batching and KV cache"

    context: FromServer[_TokenCount | None] = None
    """Maximum length of a prompt and its completion in tokens. By default, the model's context length or what the KV
    cache holds."""
    cache_tokens: _TokenCount | None = None
    """Size of the KV cache in tokens. By default, chosen from the context length and the memory."""
    cache_dtype: FromServer[CacheDtype] = "auto"
    """Precision of the KV cache: auto, float32, bfloat16, int8 or int4. auto is the precision that the kernels compute
    in. A narrower cache takes less memory and decodes long contexts faster, and changes the model's outputs."""
    batch_tokens: Annotated[int, Field(gt=0, le=2**16)] | None = None
    """The most tokens in one forward pass of continuous batching. Longer prompts get chunked prefill. By default 512,
    or 2048 with the native kernels on an NVIDIA GPU of 16 GB or more."""
    max_running: SmallCount = 64
    """The most sequences that one replica decodes at once."""
    prefix_cache: bool = True
    """Prefix caching: reuse the KV cache of prompts that begin with the same tokens."""
    shared_attention: bool = True
    """Read a shared prefix's KV cache once for all the sequences that share it."""
    ttft: FromServer[Positive | None] = None
    """Target for the time to first token, in seconds. It steers the split between prefill and decode."""
    tpot: FromServer[Positive | None] = None
    """Target for the mean time per output token, in seconds."""
    top_pages: FromServer[SmallCount | None] = None
    """Sparse attention: attend to only this many KV cache pages of 16 tokens, besides the first and the last few. It
    changes the model's outputs."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculationOptions:
    title: ClassVar[str] = "Speculative decoding"

    speculate: Annotated[int, Field(ge=0, le=16)] | None = None
    """Draft tokens in each step of speculative decoding, taken from the text so far or from --draft-model. The
    outputs stay the same. By default none, 4 with --draft-model, or up to 7 in a --pool. 0 turns it off."""
    draft_model: Text | None = None
    """Smaller model with the same tokenizer, which proposes the draft tokens."""

    @property
    def num_draft_tokens(self) -> int:
        if self.speculate is not None:
            return self.speculate
        return 4 if self.draft_model else 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplicaOptions(sections.LayoutOptions):
    layout: LayoutText | None = None
    """Parallel layout, such as dp=2,tp=2. dp counts the replicas, and each is divided by tensor (tp) and pipeline
    (pp) parallelism, or else by context (cp) or expert (ep) parallelism. auto takes the planner's choice."""
    overlap: Literal["auto", "none", "tiles", "halves", "ladder"] = "auto"
    """How tensor parallelism overlaps communication with compute. auto uses a model's Ladder residuals, or else two
    halves of a batch if there are --remote-ranks."""
    affinity: Text | None = None
    """File of typical prompts, by whose routing expert parallelism places the experts."""
    prefill_workers: SmallCount | None = None
    """Disaggregated prefill: this many of the dp replicas only prefill, and hand their KV cache to the others."""
    failure_timeout: FromServer[Seconds] = 10.0
    """Seconds of silence after which a worker counts as lost."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class EngineConfig(
    sections.OutputOptions,
    ReplicaOptions,
    sections.KernelOptions,
    sections.MemoryOptions,
    SpeculationOptions,
    SchedulerOptions,
    SamplingOptions,
    sections.QuantizationOptions,
):
    """The options of the inference engine, which `serve` and `generate` share."""

    changes: ClassVar[bool] = False
    """Whether a trainer replaces the weights."""

    model: Text | None = None
    """Model to load: a hub NAME or NAME@REVISION, a folder, a run's folder or a peft adapter."""

    @model_validator(mode="after")
    def _check_engine(self) -> "EngineConfig":
        combinations.check(combinations.SERVING, self)
        return self


SERVER_OPTIONS = options_marked(EngineConfig, Scope.SERVER)
"""What a joiner takes from the server."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class RolloutEngineConfig(EngineConfig):
    """The options of an engine whose weights a trainer replaces."""

    changes: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptFileOptions:
    title: ClassVar[str] = "Prompts and completions"

    prompts: Text | None = None
    """File, folder or glob whose rows have `prompt` or `messages`. Plain text has one prompt on each line."""
    out: Text | None = None
    """JSONL file that gets the completions as they finish. Run again with the same one to resume."""
    columns: Text | None = None
    """Column mapping, as in training, such as prompt=mr,completion=ref."""
    chat: DisallowNone[bool | None] = None
    """Put each `prompt` to the model as a user's turn. With --no-chat, the model continues it as text. By default it
    is a user's turn if the row also has a completion column, as in training."""
    group: bool = True
    """Run prompts that share a prefix together. With --no-group, they run in the file's order."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineSamplingOptions(SamplingOptions):
    """What a request to `serve` would give."""

    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Nucleus sampling: sample among the likeliest tokens whose probabilities add up to this."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...], Field(max_length=64)] = ()
    """Stop strings. A completion ends before any of them."""
    ignore_eos: bool = False
    """Go on past the end-of-sequence token, until --max-tokens."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflinePoolOptions(PoolOptions):
    listen: Text | None = None
    """HOST:PORT at which the other machines of a --pool join, with `atoll serve --join`."""
    relay: Text | None = None
    """HOST:PORT of an `atoll relay` through which the other machines of a --pool join, with `atoll serve --relay`."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class GenerateConfig(OfflinePoolOptions, OfflineSamplingOptions, EngineConfig, PromptFileOptions):
    """The options of `atoll generate`."""

    @model_validator(mode="after")
    def _check_generation(self) -> "GenerateConfig":
        if self.relay and not self.listen:
            object.__setattr__(self, "listen", ANY_LOCAL_PORT)
        combinations.check(combinations.GENERATION, self)
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    title: ClassVar[str] = "Server"

    listen: Text | None = None
    """HOST:PORT to serve on, by default 127.0.0.1:8000. Port 0 takes any free one, and --json prints the url once the
    server is ready. Beyond loopback, clients need ATOLL_API_KEY or a generated key."""
    ssl_certfile: Text | None = None
    """PEM certificate chain with which to serve HTTPS."""
    ssl_keyfile: Text | None = None
    """PEM private key of --ssl-certfile, unless that file holds it too."""
    name: Annotated[Text, Field(max_length=4096)] | None = None
    """Model name that requests use. By default, --model as it is spelled."""
    adapters: tuple[Text, ...] = ()
    """LoRA adapters to serve beside the model, each as NAME=FOLDER."""
    adapter_folders: tuple[Text, ...] = ()
    """Folders below which clients may load LoRA adapters. By default, the working folder."""
    max_requests: Count = 1024
    """The most unfinished completions. Further requests are refused with status 429."""
    max_body: Size = "16MB"
    """Maximum size of a request's body. A larger one is refused with status 413."""
    drain_seconds: Annotated[NotNegative, Field(le=86400)] = 30.0
    """Seconds for which running requests may go on after SIGTERM."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServingWorkerOptions:
    title: ClassVar[str] = "Several machines"

    join: Text | None = None
    """HOST:PORT of a server to work for, which sends the model. The worker takes a vacant rank or a stage of the
    server's --pool, or else adds a replica. lan finds the server on the local network, by ATOLL_TOKEN."""
    relay: Text | None = None
    """HOST:PORT of an `atoll relay`, through which workers connect that cannot reach the server. It implies --joiners.
    Without --model or --listen, this machine is a worker for the server that has its ATOLL_TOKEN."""
    remote_ranks: SmallCount | None = None
    """Ranks of --layout that workers on other machines fill. The server waits for them."""
    joiners: bool = False
    """Accept workers that have ATOLL_TOKEN, which must differ from the API keys. --remote-ranks and --pool imply it."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ServeConfig(PoolOptions, ServingWorkerOptions, EngineConfig, ServerOptions):
    """The options of `atoll serve`."""

    @model_validator(mode="after")
    def _check_serving(self) -> "ServeConfig":
        fill_in_relay_role(self, listen=None)
        return self
