"""What a chat request allows the reply to be: its tools, `tool_choice` and structured output."""

from typing import Any

from atoll.chat.messages import read_tools
from atoll.chat.replies.grammar import ReplyRules, check_tools
from atoll.core.errors import UserError
from atoll.serving.api.bodies import ChatCompletionBody, NamedTool
from atoll.serving.api.constraints import constraint_of
from atoll.serving.api.errors import ApiError
from atoll.serving.sampling.grammar import Grammars


def tools_of(body: ChatCompletionBody) -> list[dict[str, Any]]:
    tools = read_tools(body.tools)
    try:
        check_tools(tools)
    except UserError as error:
        raise ApiError(400, str(error), "invalid_value", "tools") from None
    return tools


def rules_of(body: ChatCompletionBody, tools: list[dict[str, Any]], grammars: Grammars) -> ReplyRules:
    """It refuses a schema that passes the limits of `grammars`."""
    choice = body.tool_choice
    requires_call = choice not in ("auto", "none")
    max_calls = None if body.parallel_tool_calls else 1
    if isinstance(choice, NamedTool):
        tools = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
        max_calls = 1
    elif choice == "none":
        tools = []
    if requires_call and not tools:
        raise ApiError(400, "tool_choice names no tool that is in tools.", "invalid_value", "tool_choice")

    schema = content_grammar = None
    constraint = constraint_of(body)
    if constraint and not requires_call:
        grammar = constraint.grammar(grammars)
        if constraint.kind == "json":
            schema = constraint.schema
        else:
            content_grammar = grammar
    rules = ReplyRules(tools, requires_call, max_calls, schema, content_grammar)
    if rules.enforced:
        # With an id, each schema's references stay relative to itself.
        schemas = [{"$id": f"urn:tool:{number}", **each} for number, each in enumerate(rules.enforced.values())]
        grammars.grammar_of({"anyOf": schemas})
    return rules
