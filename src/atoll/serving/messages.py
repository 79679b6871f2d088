"""What goes into an engine and what comes out. The same messages cross the network when it runs elsewhere."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from atoll.models.transforms import AddLora

Finish = Literal["stop", "length", "error"]
Coding = Literal["fp32", "bf16", "int8", "e3m0", "sign"]


class EngineMessage(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class TokenRules(Struct, frozen=True, omit_defaults=True):
    """Which tokens may come next. Positions count from the prompt's first token."""

    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    """Each bias is added to its sequence's last token, where the text ends in the tokens before that."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Sequences that are never completed."""
    banned_before: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """Positions, each with tokens that cannot come before it."""
    forced_at: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """Positions, each with the only tokens that can stand there."""
    allowed: tuple[int, ...] = ()
    """If there are any, no other token is drawn."""
    no_repeat_ngram_size: int = 0


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_ids: list[int] = []
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each chosen one. None reports nothing."""
    scores_prompt: bool = False
    grammar: str | None = None
    returns_logprobs: bool = False
    """Report the log-probability with which each token was drawn, so with the temperature."""
    min_p: float = 0.0
    warpers: dict[str, float] = {}
    """transformers' rarer ways to truncate the distribution, such as `typical_p`."""
    rules: TokenRules | None = None


class Request(EngineMessage, frozen=True):
    id: int
    prompt: list[int]
    sampling: SamplingParams
    adapter: int = 0
    """0 is the model itself. A number is never used twice, so it can key the prefix cache."""
    output: list[int] = []
    """What another replica has already answered."""
    waited_s: float = 0.0
    hands_over: bool = False
    """End after the first token, and give the prompt's cache with it."""
    cache: bytes = b""
    group: int = 0
    """The sequences of one client's request share a number, and take turns with other clients'. 0 is no group."""
    cache_salt: bytes = b""
    """Only requests with the same salt find each other's pages in the prefix cache."""


class Cancel(EngineMessage, frozen=True):
    id: int


class Lora(Struct, frozen=True):
    scales: dict[str, float]
    """By the name of each layer."""
    weights: bytes
    """A safetensors file, with the names LAYER.A and LAYER.B."""


class SetAdapter(EngineMessage, frozen=True):
    id: int
    lora: Lora | None
    """None removes it."""


class FollowTrainer(EngineMessage, frozen=True):
    """From a trainer, before its first `WeightChange`: what it trains."""

    shapes: dict[str, tuple[int, ...]]
    lora: AddLora | None = None


class WeightChange(EngineMessage, frozen=True):
    start: int
    coding: Coding
    payload: bytes


class SwapWeights(EngineMessage, frozen=True):
    """The changes so far make up this version. A `Ping` answers at once, and a `EngineReport` when it is in use."""

    version: int


@dataclass(frozen=True)
class SetWeights:
    """Within a process. The tensors must stay as they are until a `EngineReport` has the version."""

    version: int
    weights: Iterable[tuple[str, Any]]


Order = Request | Cancel | SetAdapter | SetWeights


class TokenLogprobs(Struct, frozen=True, array_like=True):
    logprob: float
    likeliest: list[tuple[int, float]]


class RequestUpdate(Struct, omit_defaults=True):
    id: int
    tokens: list[int] = []
    scores: list[TokenLogprobs] = []
    sampled_logprobs: list[float] = []
    prompt_scores: list[TokenLogprobs] = []
    """For each of its tokens but the first."""
    finish: Finish | None = None
    error: str = ""
    is_bad_request: bool = False
    """Whether the error lies in the request, such as in its schema, and not in the server."""
    cached_tokens: int = 0
    prefill_s: float = 0.0
    """With the first token: the time since the prompt was first scheduled."""
    cache: bytes = b""


class EngineReport(EngineMessage, frozen=True):
    updates: list[RequestUpdate]
    levels: dict[str, int]
    """How things stand now, such as the pages in use."""
    counts: dict[str, float]
    """What has happened since the last report."""
    version: int | None = None
    """Of a trainer's weights."""
