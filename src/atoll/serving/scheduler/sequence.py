"""A request's state inside the engine, and the chunk of it that one forward pass computes."""

from dataclasses import dataclass, field

from atoll.serving.messages import Request


class Sequence:
    """A request's tokens so far, and the blocks that hold their KV cache."""

    def __init__(self, request: Request, now: float) -> None:
        self.request = request
        self.tokens = request.prompt + request.output
        self.num_computed = 0
        """How many tokens are in the KV cache, or will be once the batches in flight are done."""
        self.num_cached_tokens = 0
        """How many tokens of the prompt were found in the prefix cache."""
        needs_prompt_logprobs = request.sampling.scores_prompt and not request.output
        self.logits_start = 0 if needs_prompt_logprobs else len(self.tokens) - 1
        """The first position whose logits are still needed."""

        self.block_table: list[int] = []
        """Its blocks of the KV cache, in order."""
        self.block_hashes: list[bytes] = []
        self.num_cached_blocks = 0
        """How many of its blocks were found in the prefix cache, or have been offered to it."""
        self.cache_generation = 0
        """How often the prefix cache had been reset when the sequence was admitted."""

        self.in_flight = False
        self.is_cancelled = False
        self.arrival_time = now - request.waited_s
        self.scheduled_time: float | None = None
        self.first_token_time = now if request.output else None

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_uncomputed(self) -> int:
        """How many tokens must go through the model before the next one can be sampled."""
        return len(self.tokens) - self.num_computed

    @property
    def is_decoding(self) -> bool:
        return self.num_output > 0 and self.num_uncomputed <= 1


@dataclass
class ScheduledChunk:
    """One sequence's share of a batch: a part of its prompt, or its newest token with any draft tokens."""

    sequence: Sequence
    start: int
    tokens: list[int]
    num_logits: int
    """How many of its last tokens need logits, not counting draft tokens."""
    num_draft_slots: int = 0
    """How many draft tokens the KV cache has room for."""
    draft_tokens: list[int] = field(default_factory=list)
    imports_kv_cache: bool = False
    """Whether the KV cache that came with the request must be written first."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)
