"""Replies in every text template that the installed trl ships. `pytest -rP` shows the counts."""

import importlib.util
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import jsonschema
import pytest
from replies import ARGUMENTS, BOUNDED, QUESTION, TOOLS, Speaker, calls_of, joined, parts_of, tokenizer_with

from atoll.chat.replies.grammar import ReplyRules
from atoll.core.errors import UserError

TRL = importlib.util.find_spec("trl")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(TRL is None, reason="trl is not installed")]

REASONING = 'It may rain.\n\nI could call {"name": "weather"}.'
CONTENT = "Let me look: 1 < 2, [a] {b}."
CALLS = [("weather", ARGUMENTS), ("weather_now", {})]
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_TOKEN = rf"<\|[^<>\s]+>|<\w+\|>|<{_BAR}[^<>\s]+{_BAR}>|{_BAR}DSML{_BAR}|\[/?[A-Z_]{{4,}}\]|</?(?:think|tool_call)>"


@cache
def speakers():
    """Each template's control tokens are special, so that plain detokenization would drop them."""
    found = {}
    for path in sorted((Path(TRL.origin).parent / "chat_templates").glob("*.jinja")):
        if not path.stem.endswith("_training"):
            tokens = set(re.findall(_TOKEN, path.read_text()))
            if "<think>" in tokens:
                tokens.add("</think>")
            tokenizer = tokenizer_with(path.read_text(), sorted(tokens))
            if "<|return|>" in tokens:  # Under gpt-oss, <|end|> ends a message and not the reply.
                tokenizer.eos_token = "<|return|>"
            tokenizer.bos_token = "<|start|>"
            if is_text_template(tokenizer):
                found[path.stem] = Speaker(tokenizer)
    return found


def is_text_template(tokenizer):
    try:
        return CONTENT in tokenizer.apply_chat_template(
            [QUESTION, {"role": "assistant", "content": CONTENT}], tokenize=False
        )
    except Exception:
        return False


def has_tools(speaker):
    for arguments in ({"city": "Oslo"}, '{"city": "Oslo"}'):
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        try:
            if "Oslo" in speaker.template.render(
                [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], TOOLS
            ):
                return True
        except UserError:
            pass
    return False


def replies_of(speaker):
    """Each combination that the template renders, with the parts that it kept."""
    for reasoning in ("", REASONING):
        for content in ("", CONTENT):
            for calls in ([], CALLS[:1], CALLS, CALLS[::-1]):
                try:
                    prompt, text = speaker.write(reasoning, content, calls, TOOLS)
                except UserError:
                    continue
                kept = [call for call in calls if ("75001" if call[1] else "weather_now") in text]
                if calls and content and not reasoning and text == speaker.write(content, "", calls, TOOLS)[1]:
                    yield prompt, text, (content * (content in text), "", kept)  # It writes such words as reasoning.
                elif content or calls:
                    yield prompt, text, (reasoning * (reasoning in text), content * (content in text), kept)


def test_replies_round_trip_whole_and_token_by_token():
    outcomes = defaultdict(list)
    wrong = []
    num_replies = 0
    for name, speaker in speakers().items():
        kind = "with tools" if has_tools(speaker) else "without tools, in Hermes' form"
        if not speaker.format.parses_calls:
            with pytest.raises(UserError, match="cannot parse"):
                speaker.parse("", TOOLS)
            outcomes[f"{kind}, refused"].append(name)
            continue
        replies = list(replies_of(speaker))
        assert any(calls for _, _, (_, _, calls) in replies), name
        for prompt, text, wanted in replies:
            whole = speaker.parse(text, TOOLS, prompt)
            streamed = joined(speaker.stream(text, TOOLS, prompt))
            if (whole.reasoning, whole.content.strip(), calls_of(whole)) != wanted or parts_of(streamed) != parts_of(
                whole
            ):
                wrong.append((name, text, whole))
                break
        num_replies += len(replies)
        outcomes[kind].append(name)
    print(
        f"{len(speakers())} templates, {num_replies} replies:", {kind: len(names) for kind, names in outcomes.items()}
    )
    assert not wrong, "\n".join(map(str, wrong))
    refused = outcomes["with tools, refused"]
    print("refused:", ", ".join(refused) or "none")
    assert len(refused) <= 0.05 * (len(refused) + len(outcomes["with tools"])), refused
    assert len(outcomes["with tools"]) > 50


def test_a_required_call_may_be_written_the_templates_way_and_always_follows_its_schema():
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in BOUNDED}
    calls = [("weather", {"city": "New York", "days": 3, "hourly": True, "zip": "75001"})]
    wrong = []
    for name, speaker in speakers().items():
        if not speaker.format.parses_calls:
            continue
        prompt, text = speaker.write(REASONING, "", calls, TOOLS)
        # Some templates write an empty message of content first, which a model that must call has no use for.
        text = re.sub(r"<\|content_text\|><\|end_message\|><\|message_model\|>", "", text)
        text = text.replace(', "id": "abcdefgh0"', "")  # Mistral's template prints the id, which the server assigns.
        # A channel's header may begin with a space.
        spellings = text.strip(), text.rstrip()
        if not any(speaker.allows(each, ReplyRules(TOOLS, requires_call=True), prompt) for each in spellings):
            wrong.append((name, text))
        for reply in speaker.random_replies(ReplyRules(BOUNDED, requires_call=True), 3):
            valid = [jsonschema.Draft202012Validator(schemas[tool]).is_valid(given) for tool, given in calls_of(reply)]
            if reply.content.strip() or not valid or not all(valid):
                wrong.append((name, reply))
                break
    assert not wrong, "\n".join(map(str, wrong))
