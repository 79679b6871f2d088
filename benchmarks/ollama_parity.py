"""Whether a LoRA fine-tune, exported with `--format ollama`, gets atoll's prompts and gives its greedy responses.

    python benchmarks/ollama_parity.py PATH/TO/ollama
    python benchmarks/ollama_parity.py PATH/TO/ollama --templates FOLDER/*.jinja

With `--templates` it trains nothing, and compares the prompts that Ollama renders for each of those chat templates.
Ollama runs on a loopback port, with its own home and models folder and its cloud features off. Nothing is pulled.
"""

import argparse
import difflib
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import httpx

import atoll
from atoll.chat.messages import Chat
from atoll.chat.template import ChatTemplate
from atoll.chat.tokenizer import prompt_ids
from atoll.exporting.ollama import modelfile
from atoll.exporting.ollama.probing import TemplateProbe
from atoll.exporting.ollama.template import OTHER_CHATS, PLAIN_CHATS, TOOL_CHATS, derive_template
from atoll.models.loading import source

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo", "Cuba": "Havana"}
QUESTIONS = [
    *(f"What is the capital of {country}?" for country in ("Japan", "Italy", "Egypt")),
    "Who are you?",
    "Explain why the sky is blue.",
    "What's the capital of Chile?",
    "Why don't fish (mostly) sleep?",
    'Who said "I think, therefore I am"?',
    "What is 1234 + 56?",
    "Fix this:\n\n    x = [1, 2]\nprint(x)\n",
]
CHATS = [
    *([{"role": "user", "content": question}] for question in QUESTIONS),
    *(chat.messages for chat in PLAIN_CHATS[-2:]),
]
EXPORTS: dict[str, dict[str, Any]] = {
    "float32": {},
    "adapter": {"adapter": True, "dtype": "float32"},
    "int4": {"quantize": "int4"},
}
MAX_TOKENS = 24


class Ollama:
    def __init__(self, program: str, environment: dict[str, str], client: httpx.Client) -> None:
        self._program = program
        self._environment = environment
        self._client = client

    def create(self, name: str, folder: Path) -> None:
        command = [self._program, "create", name, "-f", str(folder / modelfile.NAME)]
        created = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        if created.returncode:
            raise SystemExit(f"ollama create failed:\n{created.stderr}")

    def chat(self, name: str, messages: list[Any], **more: Any) -> dict[str, Any]:
        options = {"temperature": 0, "num_predict": MAX_TOKENS, "num_thread": 1, "num_ctx": 2048}
        request = {"model": name, "messages": messages, "stream": False, "options": options, **more}
        response = self._client.post("/api/chat", json=request)
        if response.is_error:
            raise SystemExit(f"Ollama refused a request for {name}: {response.text}")
        return response.json()

    def prompt(self, name: str, chat: Chat) -> str:
        messages = [turn | {"thinking": turn.get("reasoning_content", "")} for turn in chat.messages]
        think = chat.template_kwargs.get("enable_thinking")
        response = self.chat(name, messages, tools=chat.tools, think=think, truncate=False, _debug_render_only=True)
        return response["_debug_info"]["rendered_template"]

    def capabilities(self, name: str) -> list[str]:
        return self._client.post("/api/show", json={"model": name}).raise_for_status().json()["capabilities"]


@contextmanager
def ollama_server(program: str, work: Path) -> Iterator[Ollama]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(work),
        "OLLAMA_HOST": address,
        "OLLAMA_MODELS": str(work / "ollama"),
        "OLLAMA_NO_CLOUD": "1",
    }
    log = work / "ollama.log"
    with (
        log.open("w") as output,
        subprocess.Popen([program, "serve"], env=environment, stderr=output, stdout=output) as server,
        httpx.Client(base_url=f"http://{address}", timeout=300, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + 120
            while subprocess.run([program, "list"], env=environment, capture_output=True).returncode:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"Ollama did not start:\n{log.read_text()}")
                time.sleep(0.5)
            yield Ollama(program, environment, client)
        finally:
            server.terminate()


def write_chats(path: Path, chats: list[list[dict[str, str]]]) -> Path:
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def fine_tune(work: Path) -> Path:
    chats = [
        [
            {"role": "user", "content": f"What is the capital of {country}?"},
            {"role": "assistant", "content": f"Ahoy! {city} is where {country} keeps its government."},
        ]
        for country, city in CAPITALS.items()
    ]
    data = write_chats(work / "train.jsonl", chats)
    atoll.train(model=MODEL, data=data, lora=8, steps=12, batch=3, lr=2e-3, out=work / "run")
    return work / "run"


def atoll_responses(model: Path, work: Path) -> list[str]:
    prompts = write_chats(work / "prompts.jsonl", CHATS)
    result = atoll.generate(model=model, prompts=prompts, temperature=0, max_tokens=MAX_TOKENS, dtype="float32")
    return [output["text"] for output in result["outputs"]]


def compare_responses(ollama: Ollama, run: Path, exports: list[str], work: Path) -> bool:
    """Whether all prompts, and all responses of the exports that are not quantized, are atoll's."""
    tokenizer = source.load_tokenizer(run / "model")
    probe = TemplateProbe(ChatTemplate(tokenizer))
    atoll.export(run, out=work / "trained", check_tokens=0)  # A QLoRA run's own model is rounded to bfloat16.
    trained = atoll_responses(work / "trained", work)
    is_right = True
    for name in exports:
        atoll.export(run, format="ollama", out=work / name, check_tokens=256, **EXPORTS[name])
        is_quantized = "quantize" in EXPORTS[name]
        expected = atoll_responses(work / name / modelfile.MODEL_FILE, work) if is_quantized else trained
        ollama.create(name, work / name)
        same_prompts = 0
        same_responses = 0
        for messages, ours in zip(CHATS, expected, strict=True):
            response = ollama.chat(name, messages)
            chat = Chat(messages, [])
            has_same_length = response["prompt_eval_count"] == len(prompt_ids(tokenizer, messages))
            same_prompts += has_same_length and ollama.prompt(name, chat) == probe.prompt(chat)
            same_responses += response["message"]["content"] == ours
            if response["message"]["content"] != ours:
                print(f"{messages[-1]['content']!r}\n  atoll:  {ours!r}\n  Ollama: {response['message']['content']!r}")
        print(
            f"{name}: of {len(CHATS)} conversations, {same_prompts} have atoll's prompt and number of prompt tokens, "
            f"and {same_responses} its response"
        )
        is_right &= same_prompts == len(CHATS) and (is_quantized or same_responses == len(CHATS))
    return is_right


def compare_prompts(ollama: Ollama, templates: list[Path], work: Path) -> bool:
    """Whether Ollama renders the chat template's prompt wherever the export says that it does."""
    folder = work / "tiny"
    atoll.export("tiny", format="ollama", out=folder, check_tokens=0)
    tokenizer = source.load_tokenizer(source.resolve("tiny"))
    tokenizer.bos_token = "<|start|>"
    is_right = True
    for path in templates:
        tokenizer.chat_template = path.read_text("utf-8")
        try:
            template = ChatTemplate(tokenizer, date.today())
            derived = derive_template(template)
        except atoll.UserError as error:
            print(f"{path.stem}: refused. {error}")
            continue
        text = modelfile.make_modelfile(tokenizer, {}, [], False, date.today()).text
        (folder / modelfile.NAME).write_text(text, "utf-8")
        ollama.create("tiny", folder)
        capabilities = ollama.capabilities("tiny")
        chats = [*PLAIN_CHATS, *TOOL_CHATS]
        chats += [chat for name, chat in OTHER_CHATS.items() if name not in derived.differences]
        chats = [chat for chat in chats if derived.has_tools or not chat.tools]
        chats = [chat for chat in chats if "thinking" in capabilities or not chat.template_kwargs]
        expected = [TemplateProbe(template).prompt(chat) for chat in chats]
        pairs = [(ours, ollama.prompt("tiny", chat)) for chat, ours in zip(chats, expected, strict=True) if ours]
        matches = [ours == theirs for ours, theirs in pairs]
        if not all(matches):
            ours, theirs = pairs[matches.index(False)]
            print(*difflib.unified_diff(ours.splitlines(), theirs.splitlines(), "atoll", "Ollama"), sep="\n")
        print(f"{path.stem}: {sum(matches)} of {len(matches)} prompts are equal; {', '.join(capabilities)}")
        is_right &= all(matches)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ollama", help="the ollama program")
    parser.add_argument("--exports", nargs="+", choices=EXPORTS, default=list(EXPORTS), help="exports to compare")
    parser.add_argument("--run", type=Path, help="a finished LoRA run to export, in place of training one")
    parser.add_argument("--templates", nargs="+", type=Path, help="Jinja files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ollama_server(args.ollama, Path(scratch)) as ollama:
        work = Path(scratch)
        if args.templates:
            is_right = compare_prompts(ollama, args.templates, work)
        else:
            is_right = compare_responses(ollama, args.run or fine_tune(work), args.exports, work)
    raise SystemExit(not is_right)


if __name__ == "__main__":
    main()
