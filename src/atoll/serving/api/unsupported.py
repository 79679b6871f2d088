"""Request fields that would change the response, and that this server does not implement."""

from collections.abc import Collection
from typing import Any

from atoll.serving.api.errors import ApiError

_EMPTY: tuple[Any, ...] = ("", [], {})
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI's. Passed over, `functions` would look as if the model never chose to call.
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
    **dict.fromkeys(("suffix", "functions", "tools"), _EMPTY),
    "function_call": ("none", "auto"),
    "modalities": ([], ["text"]),
    "verbosity": ("medium",),
    "top_logprobs": (0,),
    # vLLM's.
    **dict.fromkeys(("use_beam_search", "echo", "return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("prompt_logprobs", "thinking_token_budget", "truncation_side"), ()),
    **dict.fromkeys(("chat_template", "prompt_embeds", "logits_processors", "logprob_token_ids"), _EMPTY),
    **dict.fromkeys(("kv_transfer_params", "vllm_xargs", "repetition_detection"), _EMPTY),
    **dict.fromkeys(("guided_whitespace_pattern", "structural_tag"), _EMPTY),
    # Those of SGLang, llama.cpp and transformers, whose clients also speak this API.
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "stop_regex", "lora_path", "lora"), _EMPTY),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "generation_config", "custom_logit_processor"), _EMPTY),
    **dict.fromkeys(("typical_p", "tfs_z", "repeat_penalty", "num_beams"), (1,)),
    **dict.fromkeys(("top_a", "mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "min_new_tokens", "no_stop_trim"), (0,)),
    **dict.fromkeys(("n_predict", "top_n_sigma"), (-1,)),
    "max_new_tokens": (),
}
"""With the values that change nothing."""


def refuse_unsupported(given: dict[str, Any], supported: Collection[str]) -> None:
    """Some fields are `supported` on one route only."""
    for name, neutral in UNSUPPORTED.items():
        if given.get(name) is not None and name not in supported and given[name] not in neutral:
            raise ApiError(400, f"{name} is not supported on this route. Leave it out.", "unsupported_parameter", name)
