"""Resumes a file of `generate --out` with the hub commit, template date and prompts that its completions had."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date, timedelta

from atoll.chat.template import prints_date
from atoll.config.serve import GenerateConfig
from atoll.models.loading import hub
from atoll.serving.model_info import ModelInfo
from atoll.serving.offline.output_keys import OutputKeys
from atoll.serving.offline.results import GeneratedOutput, earlier_outputs
from atoll.serving.prompts import Prompt

_SEARCHED_DAYS = 730


def at_earlier_commit(config: GenerateConfig) -> GenerateConfig:
    first = next(earlier_outputs(config.out), None)
    if first and first.model and config.model and hub.continues(config.model, first.model):
        return replace(config, model=hub.at_commit(config.model, first.commit))
    return config


def template_date(out: str | None, model_info: ModelInfo) -> date | None:
    """The date that earlier completions record, or else today's. None if the chat template prints none."""
    if not prints_date(model_info.tokenizer):
        return None
    return next((output.template_date for output in earlier_outputs(out) if output.template_date), date.today())


def continued_text(out: str | None, prompts: list[Prompt], keys: OutputKeys) -> bool:
    """Whether version 1 began the file by continuing a text that would now be put to the model as a chat."""
    return any(
        0 <= output.index < len(prompts)
        and prompts[output.index].is_chat
        and isinstance(keys.v1_content(output.index), str)
        and keys.v1_prompt(output.index, output.key) is not None
        for output in earlier_outputs(out)
    )


def recover_date(
    out: str | None, model_info: ModelInfo, prompts: list[Prompt], has_key_of: Callable[[GeneratedOutput, Prompt], bool]
) -> list[Prompt]:
    """If the file records no date: finds the one that gives a completed prompt its key, and renders all with it."""
    chats = {index for index, prompt in enumerate(prompts) if prompt.is_chat}
    earlier = next((output for output in earlier_outputs(out) if output.index in chats), None)
    today = model_info.today
    if not (today and earlier) or earlier.template_date:
        return prompts

    def rendered(prompt: Prompt) -> Prompt:
        return replace(prompt, ids=model_info.chat_ids(prompt.chat)) if prompt.chat else prompt

    # From tomorrow, since the other machine may be in another time zone.
    for days_ago in range(-1, _SEARCHED_DAYS):
        model_info.set_date(today - timedelta(days=days_ago))
        if has_key_of(earlier, rendered(prompts[earlier.index])):
            return [rendered(prompt) for prompt in prompts]
    model_info.set_date(today)
    return prompts
