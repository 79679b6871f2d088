"""A model's `generation_config.json`. Each key that transformers acts on is honored, or refused by name."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from transformers import GenerationConfig

from atoll.core.errors import UserError
from atoll.serving.messages import TokenRules

T = TypeVar("T")
_Share = Annotated[float, Field(ge=0, le=1)]
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_Ids = Annotated[tuple[_Id, ...], Field(min_length=1)]
_OneOrMore = Annotated[tuple[T, ...], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]

_WARPERS = {"top_h": None, "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
"""With the value that turns each off."""
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", *_WARPERS)
_OLD_DEFAULT_MAX_LENGTH = 20
"""transformers 4 wrote it into many files whose authors set no limit."""
UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("max_time", "exponential_decay_length_penalty", "watermarking_config", "dola_layers"), None),
    **dict.fromkeys(("constraints", "force_words_ids", "assistant_ensemble_weight"), None),
}
"""With the value that turns each off."""
WITHOUT_EFFECT = frozenset(
    (
        # Only for beam search or for models with an encoder.
        *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "decoder_start_token_id"),
        # How transformers computes the tokens.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
        *("continuous_batching_config", "low_memory", "prefill_chunk_size", "use_mtp", "speculation_type"),
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_lookbehind"),
        *("target_lookbehind", "renormalize_logits", "pad_token_id", "bos_token_id"),
        # What it returns beside them.
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
        *("transformers_version", "_from_model_config"),
        "remove_invalid_values",  # Logits that are NaN fail the request.
    )
)


class GenerationDefaults(BaseModel):
    """The keys that are honored, but for `eos_token_id`. Some tools write every number as a float."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Share = 1.0
    top_k: Annotated[int, Field(le=2**31)] = 0
    min_p: _Share = 0.0
    top_h: Annotated[float, Field(gt=0, le=1)] | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    epsilon_cutoff: Annotated[float, Field(ge=0, lt=1)] = 0.0
    eta_cutoff: Annotated[float, Field(ge=0, lt=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    max_new_tokens: Annotated[int, Field(gt=0)] | None = None
    max_length: Annotated[int, Field(gt=0)] | None = None
    min_new_tokens: _Id | None = None
    min_length: _Id = 0
    stop_strings: _OneOrMore[Annotated[str, Field(min_length=1)]] = ()
    no_repeat_ngram_size: _Id = 0
    bad_words_ids: tuple[_Ids, ...] = ()
    sequence_bias: tuple[tuple[_Ids, Annotated[float, Field(allow_inf_nan=True)]], ...] = ()
    suppress_tokens: tuple[_Id, ...] = ()
    begin_suppress_tokens: tuple[_Id, ...] = ()
    forced_bos_token_id: _Id | None = None
    forced_eos_token_id: _OneOrMore[_Id] = ()

    @classmethod
    def of(cls, saved: dict[str, Any], override: str | None = None) -> "GenerationDefaults":
        """`override` is the JSON of `--override-generation-config`."""
        given = _in_effect(saved | _read_override(override))
        if unsupported := [key for key in given if key not in cls.model_fields]:
            raise _refusal(unsupported, f"sets {' and '.join(unsupported)}, which atoll does not implement")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            raise _refusal([key], f"has a bad {key}: {first['msg'].lower()}") from None

    @property
    def sampling(self) -> dict[str, Any]:
        """Fields of `SamplingParams`. The temperature is left to the caller."""
        return {
            "top_p": self.top_p,
            "top_k": max(self.top_k, 0),
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "warpers": {key: getattr(self, key) for key, off in _WARPERS.items() if getattr(self, key) != off},
        }

    def max_tokens(self, prompt_length: int) -> int | None:
        """For a caller who sets no limit."""
        if self.max_new_tokens or not self.max_length:
            return self.max_new_tokens
        if prompt_length >= self.max_length:
            raise UserError(
                f"The prompt has {prompt_length} tokens, and the model's generation_config.json sets max_length to "
                f"{self.max_length}. Give --max-tokens, or max_tokens in a request."
            )
        return self.max_length - prompt_length

    def min_tokens(self, prompt_length: int) -> int:
        return max(self.min_length - prompt_length, 0) if self.min_new_tokens is None else self.min_new_tokens

    def rules(
        self,
        prompt_length: int,
        max_tokens: int,
        end_ids: Collection[int],
        min_tokens: int,
        bad_words: Sequence[tuple[int, ...]] = (),
        allowed: tuple[int, ...] = (),
    ) -> TokenRules | None:
        """With a request's own `bad_words` and `allowed` tokens. None if there are no rules."""
        # As in transformers, bad_words_ids cannot ban an end token, and suppress_tokens can.
        banned = [word for word in self.bad_words_ids if len(word) > 1 or word[0] not in end_ids]
        banned += [(token,) for token in self.suppress_tokens]
        banned_before = []
        forced_at: list[tuple[int, tuple[int, ...]]] = []
        first_free = prompt_length
        if self.forced_bos_token_id is not None and prompt_length == 1:
            forced_at.append((1, (self.forced_bos_token_id,)))
            first_free += 1
        if self.forced_eos_token_id:
            forced_at.append((prompt_length + max_tokens - 1, self.forced_eos_token_id))
        if self.begin_suppress_tokens:
            banned_before.append((first_free + 1, self.begin_suppress_tokens))
        if min_tokens:
            banned_before.append((prompt_length + min_tokens, tuple(end_ids)))
        rules = TokenRules(
            sequence_bias=self.sequence_bias,
            bad_words=(*banned, *bad_words),
            banned_before=tuple(banned_before),
            forced_at=tuple(forced_at),
            allowed=allowed,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
        )
        return None if rules == TokenRules() else rules


def read_generation_config(folder: Path) -> dict[str, Any]:
    """As in transformers, a model without that file has these keys in `config.json`."""
    path = folder / "generation_config.json"
    if path.exists():
        return _read_object(path)
    # Old files list every default, so a false do_sample there is nobody's choice.
    return {key: value for key, value in _read_object(folder / "config.json").items() if value or key != "do_sample"}


def keys_in_effect(saved: dict[str, Any]) -> list[str]:
    """Those that change transformers' completions, but for `eos_token_id`."""
    defaults = GenerationDefaults().model_dump()
    given = _in_effect(saved)
    return [key for key, value in given.items() if key != "do_sample" and value != defaults.get(key)]


def _in_effect(saved: dict[str, Any]) -> dict[str, Any]:
    """transformers passes over keys that it does not know. One that only a later version of it knows is kept."""
    known = {*vars(GenerationConfig()), *GenerationDefaults.model_fields} - WITHOUT_EFFECT - {"eos_token_id"}
    if not saved.get("do_sample"):
        known -= set(_SAMPLING_KEYS)
    off = UNSUPPORTED | {"max_length": _OLD_DEFAULT_MAX_LENGTH}
    return {key: value for key, value in saved.items() if key in known and value not in (None, [], off.get(key))}


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _read_override(text: str | None) -> dict[str, Any]:
    try:
        override = json.loads(text or "{}")
    except (ValueError, RecursionError):
        override = None
    if not isinstance(override, dict):
        raise UserError("""--override-generation-config must be a JSON object, such as '{"num_beams": null}'.""")
    for key in override:
        if key not in vars(GenerationConfig()) or key == "eos_token_id":
            raise UserError(f"--override-generation-config cannot set {key[:80]!r}. Remove that key.")
    return override


def _refusal(keys: list[str], problem: str) -> UserError:
    return UserError(
        f"The model's generation config {problem}. "
        f"To go without, give --override-generation-config '{json.dumps(dict.fromkeys(keys))}'."
    )
