"""The structured output that a request asks for, in OpenAI's spelling or in either of vLLM's."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from atoll.serving.api.bodies import GenerationBody
from atoll.serving.api.errors import ApiError
from atoll.serving.sampling.grammar import Grammars

_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class OutputConstraint:
    field: str
    """The request field that asks for it."""
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any

    def grammar(self, grammars: Grammars) -> str:
        match self.kind:
            case "json":
                return grammars.grammar_of(self.schema)
            case "regex":
                return grammars.grammar_of_regex(self.value)
            case "choice":
                return grammars.grammar_of_choices(self.value)
            case "grammar":
                return grammars.grammar_of_source(self.value)

    @property
    def schema(self) -> dict[str, Any]:
        """vLLM also takes a JSON schema as text."""
        try:
            return msgspec.json.decode(self.value, type=dict) if isinstance(self.value, str) else self.value
        except (msgspec.DecodeError, RecursionError) as error:
            raise ApiError(400, f"{self.field} is no JSON schema: {error}.", "invalid_value", self.field) from None


def constraint_of(body: GenerationBody) -> OutputConstraint | None:
    structured = body.structured_outputs
    candidates = [
        OutputConstraint("guided_json", "json", body.guided_json),
        OutputConstraint("guided_regex", "regex", body.guided_regex),
        OutputConstraint("guided_choice", "choice", body.guided_choice),
        OutputConstraint("guided_grammar", "grammar", body.guided_grammar),
        OutputConstraint("structured_outputs.json", "json", structured.json_schema),
        OutputConstraint("structured_outputs.regex", "regex", structured.regex),
        OutputConstraint("structured_outputs.choice", "choice", structured.choice),
        OutputConstraint("structured_outputs.grammar", "grammar", structured.grammar),
        OutputConstraint("structured_outputs.json_object", "json", _ANY_OBJECT if structured.json_object else None),
        OutputConstraint("response_format", "json", _response_schema(body)),
    ]
    given = [constraint for constraint in candidates if constraint.value is not None]
    # Clients that serve several versions of vLLM send one constraint in both spellings.
    for other in given[1:]:
        if (other.kind, other.value) != (given[0].kind, given[0].value):
            message = f"{given[0].field} and {other.field} both constrain the output. Leave one of them out."
            raise ApiError(400, message, "invalid_value", other.field)
    return given[0] if given else None


def _response_schema(body: GenerationBody) -> dict[str, Any] | None:
    if not body.response_format or body.response_format.type == "text":
        return None
    if body.response_format.type == "json_object":
        return _ANY_OBJECT
    if not body.response_format.json_schema:
        raise ApiError(400, "response_format needs json_schema.", "invalid_value", "response_format")
    return body.response_format.json_schema.given
