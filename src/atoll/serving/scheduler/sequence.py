"""A request's place in the engine, and the part of it that one pass computes."""

from dataclasses import dataclass, field

from atoll.serving.messages import Request


class Sequence:
    def __init__(self, request: Request, now: float) -> None:
        self.request = request
        self.tokens = request.prompt + request.output
        self.computed = 0
        """How many tokens the cache has, or will have once the passes in flight are done."""
        self.wanted = 0 if request.sampling.scores_prompt and not request.output else len(self.tokens) - 1
        """The first position whose logits are still needed."""
        self.cached = 0
        """How many tokens of the prompt were found in the cache."""
        self.pages: list[int] = []
        self.keys: list[bytes] = []
        self.num_named = 0
        self.era = 0
        """How often the weights had changed when its first page was computed."""
        self.in_flight = self.is_cancelled = False
        self.arrived = now - request.waited_s
        self.scheduled: float | None = None
        self.first_token = now if request.output else None

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_left(self) -> int:
        """Before it can have a new token."""
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.num_output > 0 and self.num_left <= 1


@dataclass
class ScheduledChunk:
    sequence: Sequence
    start: int
    tokens: list[int]
    num_logits: int
    """Of how many of its last tokens, not counting guesses."""
    room: int = 0
    """For how many guesses it has pages."""
    guesses: list[int] = field(default_factory=list)
    brings_cache: bool = False
    """Whether the request's own cache must be written first."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)
