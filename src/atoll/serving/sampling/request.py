"""What the sampler is asked for each row of logits, and what it reports besides the token."""

from collections import abc
from dataclasses import dataclass

from atoll.serving.messages import SamplingParams, TokenLogprobs
from atoll.serving.sampling.grammar_process import MatcherState
from atoll.serving.scheduler.sequence import Sequence


@dataclass
class SampleRequest:
    sequence: Sequence
    draft_tokens: abc.Sequence[int] = ()
    """Tokens that stand between the sequence and the one to sample."""
    grammar_state: MatcherState | None = None
    num_top_logprobs: int | None = None
    """None asks for no `token_logprobs`."""
    prompt_token: int | None = None
    """For a row that predicts a token of the prompt. That token is scored, and none is sampled."""

    logprob: float = 0.0
    """Set by `sample`: the log-probability with which the token was sampled."""
    token_logprobs: TokenLogprobs | None = None
    """Set by `sample`: the model's own log-probabilities, before any penalty or temperature."""
    bans_all_tokens: bool = False
    """Set by `sample`: whether the request's rules and grammar have left no token."""

    @property
    def params(self) -> SamplingParams:
        return self.sequence.request.sampling


RequestsByRow = dict[int, SampleRequest]
"""In the order of the rows."""
