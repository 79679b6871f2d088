"""A verb's `--help`: an example, the common options, and then the others by section."""

import shutil
import textwrap
from typing import Any

from atoll.cli.verbs import VERBS
from atoll.config.descriptions import OptionDescription, by_section, describe_options

_INDENT = 28
_WIDTHS = (70, 120)
_ABOUT_FILES = "Every option is also a key of RUN.toml: --seq-len is seq_len there. Flags override the file."


def help_text(config_class: Any, verb: str) -> str:
    width = min(max(shutil.get_terminal_size((100, 24)).columns, _WIDTHS[0]), _WIDTHS[1])
    about = VERBS[verb]
    options = {option.name: option for option in describe_options(config_class)}
    positional = [option.usage for option in options.values() if option.is_positional]
    common = [options.pop(name) for name in about.common]
    sections = {"Common options": common} | by_section(list(options.values()))

    paragraphs = [
        f"usage: atoll {verb} {' '.join(positional) or '[RUN.toml]'} [OPTIONS]",
        textwrap.fill(about.summary, width),
        f"Example:\n  atoll {verb} {about.example}",
    ]
    for title, members in sections.items():
        if members:
            paragraphs.append("\n".join([f"{title}:", *(_entry(option, width) for option in members)]))
    if not positional:
        paragraphs.append(textwrap.fill(_ABOUT_FILES, width, break_on_hyphens=False))
    return "\n\n".join(paragraphs)


def _entry(option: OptionDescription, width: int) -> str:
    sentences = [option.help]
    if option.choices:
        sentences.append(f"Choices: {', '.join(option.choices)}.")
    if option.default:
        sentences.append(f"Default: {option.default}.")
    margin = " " * _INDENT
    text = textwrap.fill(
        " ".join(sentences), width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
    )
    heading = f"  {option.usage}  "
    if len(heading) > _INDENT:
        return f"{heading.rstrip()}\n{text}"
    return heading + text[len(heading) :]
