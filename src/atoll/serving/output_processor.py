"""What a pass's logits add to each answer."""

from collections import defaultdict
from concurrent.futures import Future

from torch import Tensor

from atoll.serving.messages import RequestUpdate, TokenLogprobs
from atoll.serving.sampling.grammar import GrammarMatcher, Grammars, allowed_by, refusal
from atoll.serving.sampling.grammar_process import MatcherState
from atoll.serving.sampling.sampler import SampleRequest, sample, score
from atoll.serving.scheduler.sequence import ScheduledChunk, Sequence

_NO_CHOICE = "The model failed on this request, or gave NaN or infinity."
_RULED_OUT = (
    "No token can come next. Loosen bad_words, allowed_token_ids, min_tokens, the structured output "
    "or the bans in the model's generation_config.json."
)


class OutputProcessor:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._matchers: dict[Sequence, GrammarMatcher] = {}
        self._prompt_scores: defaultdict[Sequence, list[TokenLogprobs]] = defaultdict(list)

    def forget(self, sequence: Sequence) -> None:
        if matcher := self._matchers.pop(sequence, None):
            matcher.close()
        self._prompt_scores.pop(sequence, None)

    def first_mask(self, sequence: Sequence) -> Future[MatcherState] | None:
        """For a sequence with a grammar. None while too many other grammars are in use."""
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
            update.error = refusal(state.error)
            update.is_bad_request = True

    def read(self, pieces: list[ScheduledChunk], logits: Tensor | None) -> list[RequestUpdate | None]:
        """For each piece. A prompt that is not yet through has none. If it raises, the pieces may be read again."""
        if logits is None:
            return [None] * len(pieces)
        rows = list[int]()
        draws = []
        first = 0
        log_p = {}
        for piece in pieces:
            sequence = piece.sequence
            end = first + piece.num_logits + len(piece.guesses)
            ends = piece.stop == len(sequence.tokens)
            if sequence.request.sampling.logprobs is not None and end > first:
                log_p[sequence] = self._score_prompt(piece, logits[first:end].log_softmax(1), piece.num_logits - ends)
            if ends:
                rows += range(end - 1 - len(piece.guesses), end)
                allowed = self._allowed(sequence)
                draws += [
                    SampleRequest(sequence, piece.guesses[:kept], allowed) for kept in range(len(piece.guesses) + 1)
                ]
            first = end
        tokens = sample(logits if len(rows) == len(logits) else logits[rows], draws) if rows else []
        drawn = zip(tokens, draws, strict=True)
        updates = [
            self._update(piece, [next(drawn) for _ in range(len(piece.guesses) + 1)], log_p.get(piece.sequence))
            if piece.stop == len(piece.sequence.tokens)
            else None
            for piece in pieces
        ]
        for piece, update in zip(pieces, updates, strict=True):
            if update:
                update.prompt_scores = self._prompt_scores.pop(piece.sequence, [])
        return updates

    def _score_prompt(self, piece: ScheduledChunk, log_p: Tensor, count: int) -> Tensor:
        """The first `count` rows predict tokens of the prompt. It returns the rest."""
        sequence = piece.sequence
        first = piece.stop - piece.num_logits + 1
        if count:
            del self._prompt_scores[sequence][first - 1 :]  # What a pass that failed has left.
        for row, token in zip(log_p[:count], sequence.tokens[first : first + count], strict=True):
            self._prompt_scores[sequence].append(score(row, token, sequence.request.sampling.logprobs or 0))
        return log_p[count:]

    def _allowed(self, sequence: Sequence) -> Tensor | None:
        matcher = self._matchers.get(sequence)
        return allowed_by(matcher.state.result()) if matcher else None

    def _update(
        self, piece: ScheduledChunk, drawn: list[tuple[int | None, SampleRequest]], log_p: Tensor | None
    ) -> RequestUpdate:
        sequence = piece.sequence
        sampling = piece.sequence.request.sampling
        update = RequestUpdate(sequence.request.id)
        left = sampling.max_tokens - sequence.num_output
        for place, (token, draw) in enumerate(drawn[:left] if drawn[0][0] is not None else drawn[:1]):
            if token is None:
                update.finish = "error"
                update.error = _RULED_OUT if draw.is_ruled_out else _NO_CHOICE
                update.is_bad_request = draw.is_ruled_out
                break
            update.tokens.append(token)
            if sampling.returns_logprobs:
                update.sampled_logprobs.append(draw.logprob)
            if log_p is not None:
                update.scores.append(score(log_p[place], token, sampling.logprobs or 0))
            if token in sampling.stop_ids:
                update.finish = "stop"
            if update.finish or [token] != piece.guesses[place : place + 1]:
                break
        update.finish = update.finish or ("length" if len(update.tokens) >= left else None)
        return update
