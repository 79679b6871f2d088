"""A corpus that needs no download: the documentation text that comes with Python."""

from atoll.core.errors import UserError

BUILTIN = "builtin:train"
BUILTIN_EVAL = "builtin:eval"

_PARAGRAPHS_PER_PASSAGE = 8
_EVAL_EVERY = 20


def builtin_text(source: str) -> str:
    if source not in (BUILTIN, BUILTIN_EVAL):
        raise UserError(f"There is no built-in corpus {source!r}. Use {BUILTIN} or {BUILTIN_EVAL}.")
    from pydoc_data.topics import topics

    # Many topics repeat others word for word, which would put held-out text into the training part.
    paragraphs = dict.fromkeys(part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n"))
    wants_eval = source == BUILTIN_EVAL
    kept = []
    for number, paragraph in enumerate(filter(None, paragraphs)):
        passage = number // _PARAGRAPHS_PER_PASSAGE
        is_eval = passage % _EVAL_EVERY == _EVAL_EVERY - 1
        if is_eval == wants_eval:
            kept.append(paragraph)
    return "\n\n".join(kept)
