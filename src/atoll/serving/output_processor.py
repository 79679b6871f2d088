"""Turns a batch's logits into an update for each request: new tokens, log-probabilities and the finish reason."""

from collections import defaultdict
from concurrent.futures import Future

import torch
from torch import Tensor

from atoll.core.device import synchronize
from atoll.serving.messages import RequestUpdate, TokenLogprobs
from atoll.serving.sampling.grammar import GrammarMatcher, Grammars, schema_error_message
from atoll.serving.sampling.grammar_process import MatcherState
from atoll.serving.sampling.request import SampleRequest
from atoll.serving.sampling.sampler import sample
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence

_NO_FINITE_LOGIT = (
    "The model failed on this request, or gave NaN or infinity. "
    "In float16 that may be an overflow, which --dtype float32 avoids."
)
_ALL_TOKENS_BANNED = (
    "No token can come next. Loosen bad_words, allowed_token_ids, min_tokens, the structured output "
    "or the bans in the model's generation_config.json."
)


class OutputProcessor:
    """Samples tokens, verifies draft tokens, and keeps each sequence's position in its grammar."""

    def __init__(self, grammars: Grammars, device: torch.device) -> None:
        self._grammars = grammars
        self._device = device
        self._matchers: dict[Sequence, GrammarMatcher] = {}
        self._prompt_logprobs: defaultdict[Sequence, list[TokenLogprobs]] = defaultdict(list)

    def process(self, chunks: list[ScheduledChunk], logits: Tensor | None) -> list[RequestUpdate | None]:
        """An update for each chunk, or None where the prefill goes on. If it raises, the chunks may be retried."""
        if logits is None:
            synchronize(self._device)  # Or the scheduler would take this batch to cost no time.
            return [None] * len(chunks)
        requests = [self._requests_of(chunk) for chunk in chunks]
        tokens = iter(sample(logits, [request for own in requests for request in own]))

        updates: list[RequestUpdate | None] = []
        for chunk, own in zip(chunks, requests, strict=True):
            samples = [(next(tokens), request) for request in own]
            num_prompt_rows = _num_prompt_rows(chunk)
            if num_prompt_rows:
                self._record_prompt_logprobs(chunk, own[:num_prompt_rows])
            updates.append(_accept(chunk, samples[num_prompt_rows:]) if _ends_sequence(chunk) else None)
        # This comes last, since a retry would not find them again.
        for chunk, update in zip(chunks, updates, strict=True):
            if update:
                update.prompt_logprobs = self._prompt_logprobs.pop(chunk.sequence, [])
        return updates

    def forget(self, sequence: Sequence) -> None:
        if matcher := self._matchers.pop(sequence, None):
            matcher.close()
        self._prompt_logprobs.pop(sequence, None)

    def first_mask(self, sequence: Sequence) -> Future[MatcherState] | None:
        """Starts to compile the sequence's grammar. Returns None while too many other grammars are in use."""
        request = sequence.request
        if sequence not in self._matchers:
            matcher = self._grammars.matcher(request.sampling.grammar or "", request.output)
            if matcher is None:
                return None
            self._matchers[sequence] = matcher
        return self._matchers[sequence].state

    def next_mask(self, sequence: Sequence, update: RequestUpdate | None) -> Future[MatcherState] | None:
        """If the sequence has a grammar, `update` is not final until `apply_grammar` has had this result."""
        matcher = self._matchers.get(sequence)
        if not (matcher and update and update.tokens and update.finish in (None, "length")):
            return None
        matcher.advance(update.tokens)
        return matcher.state

    def apply_grammar(self, update: RequestUpdate, state: MatcherState) -> None:
        if state.is_complete:
            update.finish = "stop"
        elif state.error and not update.finish:
            update.finish = "error"
            update.error = schema_error_message(state.error)
            update.is_bad_request = True

    def _requests_of(self, chunk: ScheduledChunk) -> list[SampleRequest]:
        """One for each of the chunk's rows of logits."""
        sequence = chunk.sequence
        num_top = sequence.request.sampling.logprobs
        start = chunk.stop - chunk.num_logits + 1
        requests = [
            SampleRequest(sequence, num_top_logprobs=num_top, prompt_token=token)
            for token in sequence.tokens[start : start + _num_prompt_rows(chunk)]
        ]
        if _ends_sequence(chunk):
            matcher = self._matchers.get(sequence)
            state = matcher.state.result() if matcher else None
            # One token is sampled after the sequence, and one after each of its draft tokens.
            for count in range(len(chunk.draft_tokens) + 1):
                requests.append(SampleRequest(sequence, chunk.draft_tokens[:count], state, num_top))
        return requests

    def _record_prompt_logprobs(self, chunk: ScheduledChunk, requests: list[SampleRequest]) -> None:
        recorded = self._prompt_logprobs[chunk.sequence]
        del recorded[chunk.stop - chunk.num_logits :]  # What a failed batch has left.
        recorded += [request.token_logprobs for request in requests if request.token_logprobs]


def _num_prompt_rows(chunk: ScheduledChunk) -> int:
    """How many of its rows of logits predict tokens of the prompt."""
    return chunk.num_logits - 1 if _ends_sequence(chunk) else chunk.num_logits


def _ends_sequence(chunk: ScheduledChunk) -> bool:
    return chunk.stop == len(chunk.sequence.tokens)


def _accept(chunk: ScheduledChunk, samples: list[tuple[int | None, SampleRequest]]) -> RequestUpdate:
    """Takes sampled tokens up to the first that differs from its draft token, or that ends the completion."""
    sequence = chunk.sequence
    sampling = sequence.request.sampling
    update = RequestUpdate(sequence.request.id)
    num_remaining = sampling.max_tokens - sequence.num_output
    first_sampled, _ = samples[0]
    # A failure is reported even to a request that asks for no new tokens.
    limit = 1 if first_sampled is None else num_remaining
    for index, (token, request) in enumerate(samples[:limit]):
        if token is None:
            update.finish = "error"
            update.error = _ALL_TOKENS_BANNED if request.bans_all_tokens else _NO_FINITE_LOGIT
            update.is_bad_request = request.bans_all_tokens
            break
        update.tokens.append(token)
        if sampling.returns_logprobs:
            update.sampled_logprobs.append(request.logprob)
        if request.token_logprobs:
            update.logprobs.append(request.token_logprobs)
        if token in sampling.stop_ids:
            update.finish = "stop"
            break
        if index == len(chunk.draft_tokens) or token != chunk.draft_tokens[index]:
            break
    if not update.finish and len(update.tokens) >= num_remaining:
        update.finish = "length"
    return update
