"""Turns a batch's logits into an update for each request: new tokens, log-probabilities and the finish reason."""

from collections import defaultdict
from concurrent.futures import Future

from torch import Tensor

from atoll.serving.messages import RequestUpdate, TokenLogprobs
from atoll.serving.sampling.grammar import GrammarMatcher, Grammars, schema_error_message, token_mask
from atoll.serving.sampling.grammar_process import MatcherState
from atoll.serving.sampling.sampler import SampleRequest, sample, token_logprobs
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence

_NO_FINITE_LOGIT = "The model failed on this request, or gave NaN or infinity."
_ALL_TOKENS_BANNED = (
    "No token can come next. Loosen bad_words, allowed_token_ids, min_tokens, the structured output "
    "or the bans in the model's generation_config.json."
)


class OutputProcessor:
    """Samples tokens, verifies draft tokens, and keeps each sequence's position in its grammar."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._matchers: dict[Sequence, GrammarMatcher] = {}
        self._prompt_logprobs: defaultdict[Sequence, list[TokenLogprobs]] = defaultdict(list)

    def process(self, chunks: list[ScheduledChunk], logits: Tensor | None) -> list[RequestUpdate | None]:
        """An update for each chunk, or None where the prefill goes on. If it raises, the chunks may be retried."""
        if logits is None:
            return [None] * len(chunks)
        rows: list[int] = []
        requests: list[SampleRequest] = []
        logprobs: dict[Sequence, Tensor] = {}
        start = 0
        for chunk in chunks:
            sequence = chunk.sequence
            stop = start + chunk.num_logits + len(chunk.draft_tokens)
            if sequence.request.sampling.logprobs is not None and stop > start:
                logprobs[sequence] = self._record_prompt_logprobs(chunk, logits[start:stop].log_softmax(1))
            if _ends_sequence(chunk):
                # One token is sampled after the sequence, and one after each of its draft tokens.
                num_samples = len(chunk.draft_tokens) + 1
                mask = self._current_mask(sequence)
                rows += range(stop - num_samples, stop)
                requests += [SampleRequest(sequence, chunk.draft_tokens[:count], mask) for count in range(num_samples)]
            start = stop

        tokens = []
        if rows:
            tokens = sample(logits if len(rows) == len(logits) else logits[rows], requests)

        samples = zip(tokens, requests, strict=True)
        updates: list[RequestUpdate | None] = []
        for chunk in chunks:
            if _ends_sequence(chunk):
                own_samples = [next(samples) for _ in range(len(chunk.draft_tokens) + 1)]
                updates.append(_accept(chunk, own_samples, logprobs.get(chunk.sequence)))
            else:
                updates.append(None)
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

    def _current_mask(self, sequence: Sequence) -> Tensor | None:
        matcher = self._matchers.get(sequence)
        return token_mask(matcher.state.result()) if matcher else None

    def _record_prompt_logprobs(self, chunk: ScheduledChunk, logprobs: Tensor) -> Tensor:
        """Consumes the rows that predict tokens of the prompt, and returns the rest."""
        sequence = chunk.sequence
        num_rows = chunk.num_logits - 1 if _ends_sequence(chunk) else chunk.num_logits
        if num_rows:
            start = chunk.stop - chunk.num_logits + 1
            recorded = self._prompt_logprobs[sequence]
            del recorded[start - 1 :]  # What a failed batch has left.
            for row, token in zip(logprobs[:num_rows], sequence.tokens[start : start + num_rows], strict=True):
                recorded.append(token_logprobs(row, token, sequence.request.sampling.logprobs or 0))
        return logprobs[num_rows:]


def _ends_sequence(chunk: ScheduledChunk) -> bool:
    return chunk.stop == len(chunk.sequence.tokens)


def _accept(
    chunk: ScheduledChunk, samples: list[tuple[int | None, SampleRequest]], logprobs: Tensor | None
) -> RequestUpdate:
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
        if logprobs is not None:
            update.logprobs.append(token_logprobs(logprobs[index], token, sampling.logprobs or 0))
        if token in sampling.stop_ids:
            update.finish = "stop"
            break
        if index == len(chunk.draft_tokens) or token != chunk.draft_tokens[index]:
            break
    if not update.finish and len(update.tokens) >= num_remaining:
        update.finish = "length"
    return update
