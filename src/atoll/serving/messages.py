"""An engine's commands and reports. The same messages cross the network when it runs in another process."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from atoll.models.transforms import AddLora

FinishReason = Literal["stop", "length", "error"]
Coding = Literal["fp32", "bf16", "int8", "e3m0", "sign"]


class EngineMessage(Struct, frozen=True, tag=True, omit_defaults=True):
    """The base of all that serving processes send each other."""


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
    """If there are any, no other token is sampled."""
    no_repeat_ngram_size: int = 0


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    """The field names here and in `TokenRules` go into the stored keys of `generate --out`, so they must stay."""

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
    """How many top log-probabilities to report beside each sampled token's. None reports nothing."""
    scores_prompt: bool = False
    """Report `logprobs` for the prompt's tokens too."""
    grammar: str | None = None
    returns_logprobs: bool = False
    """Report the log-probability with which each token was sampled, so with the temperature."""
    min_p: float = 0.0
    warpers: dict[str, float] = {}
    """transformers' rarer ways to truncate the distribution, such as `typical_p`."""
    rules: TokenRules | None = None


class Request(EngineMessage, frozen=True):
    """Asks an engine for one completion."""

    id: int
    prompt: list[int]
    sampling: SamplingParams
    adapter: int = 0
    """0 is the base model. An adapter's id is never used twice, so it can key the prefix cache."""
    output: list[int] = []
    """The tokens that another replica has already generated."""
    waited_s: float = 0.0
    """The time since the request reached the router."""
    prefill_only: bool = False
    """End after the first token, and return the prompt's KV cache with it."""
    cache: bytes = b""
    """The prompt's KV cache, from a prefill replica."""
    group: int = 0
    """The sequences of one client's request share a number, and take turns with other clients'. 0 is no group."""
    cache_salt: bytes = b""
    """Only requests with the same salt share blocks in the prefix cache."""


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
    """None unloads the adapter."""


class FollowTrainer(EngineMessage, frozen=True):
    """A trainer says which parameters it trains, before its first `WeightChange`."""

    shapes: dict[str, tuple[int, ...]]
    lora: AddLora | None = None


class WeightChange(EngineMessage, frozen=True):
    """A compressed update to the trained parameters, from the flat index `start` on."""

    start: int
    coding: Coding
    payload: bytes


class SwapWeights(EngineMessage, frozen=True):
    """The changes so far make up this weight version. A `Ping` confirms receipt, and an `EngineReport` its use."""

    version: int


@dataclass(frozen=True)
class SetWeights:
    """New weights from the same process. They must not change until an `EngineReport` has this weight version."""

    version: int
    weights: Iterable[tuple[str, Any]]


EngineCommand = Request | Cancel | SetAdapter | SetWeights


class TokenLogprobs(Struct, frozen=True, array_like=True):
    logprob: float
    top_logprobs: list[tuple[int, float]]


class RequestUpdate(Struct, omit_defaults=True):
    """What one forward pass has added to a completion."""

    id: int
    tokens: list[int] = []
    logprobs: list[TokenLogprobs] = []
    sampled_logprobs: list[float] = []
    prompt_logprobs: list[TokenLogprobs] = []
    """For each token of the prompt but the first."""
    finish: FinishReason | None = None
    error: str = ""
    is_bad_request: bool = False
    """Whether the error lies in the request, such as in its schema, and not in the server."""
    cached_tokens: int = 0
    prefill_s: float = 0.0
    """With the first token: the time since the prompt was first scheduled."""
    kv_cache: bytes = b""
    """The prompt's, if the request is `prefill_only`."""


class EngineReport(EngineMessage, frozen=True):
    """An engine sends one after each turn of its loop."""

    updates: list[RequestUpdate]
    gauges: dict[str, int]
    """Present values, such as the number of running requests."""
    counts: dict[str, float]
    """Increments since the last report, such as the number of forward passes."""
    version: int | None = None
    """The weight version in use, if a trainer has sent weights."""
    decode_s: float = 0.0
    """The time of the fastest recent decode step, which depends little on the load. It is 0 before the first."""
