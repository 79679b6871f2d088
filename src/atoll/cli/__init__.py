"""The `atoll` command. Each verb is a module with a `main(arguments)`, imported only when it is used."""

import sys
from importlib import import_module

from atoll.cli.verbs import VERBS
from atoll.core.containers import limit_thread_pools
from atoll.core.errors import AtollError
from atoll.core.output import best_effort_stderr, open_missing_streams
from atoll.core.signals import SignalInterrupt, interrupt_on_signals
from atoll.core.text import is_utf8, printable

_USAGE = "\n".join(
    [
        "usage: atoll VERB [RUN.toml] [OPTIONS]\n",
        "Train, fine-tune and serve Hugging Face language models on the machines you have.\n",
        *(f"  {verb:10}{about.summary}" for verb, about in VERBS.items()),
        "\n`atoll VERB --help` lists a verb's options, and `atoll --version` gives the release.",
    ]
)


@best_effort_stderr()
def run(arguments: list[str]) -> int:
    verb = arguments[0] if arguments else "--help"
    if verb in ("-h", "--help", "help"):
        print(_USAGE)
    elif verb == "--version":
        print(import_module("importlib.metadata").version("atoll"))
    elif verb not in VERBS:
        print(f"atoll: there is no verb {verb!r}.\n\n{_USAGE}", file=sys.stderr)
        return 2
    else:
        limit_thread_pools()
        try:
            with interrupt_on_signals():
                import_module(f"atoll.cli.{verb}").main(arguments[1:])
        except AtollError as error:
            print(f"atoll: {printable(str(error))}", file=sys.stderr)
            return error.exit_code
        except UnicodeEncodeError as error:
            # A library has met a name that no option gave, such as the home folder's.
            if is_utf8(error.object[error.start]):
                raise
            name = printable(error.object[max(error.start - 200, 0) : error.end + 200].strip())
            print(f"atoll: {name} is not UTF-8. Rename that file or folder.", file=sys.stderr)
            return 2
        except KeyboardInterrupt as interrupt:
            print("atoll: stopped.", file=sys.stderr)
            return interrupt.exit_code if isinstance(interrupt, SignalInterrupt) else 130
        except BrokenPipeError:  # As after `| head`.
            return 141
    return 0


def main() -> None:
    open_missing_streams()
    # Windows would write to a file or a pipe in its code page, and the output of --json must be UTF-8.
    encoding = "utf-8" if sys.platform == "win32" else None
    # An example or a sample may hold characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))
