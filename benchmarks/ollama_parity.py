"""Whether a LoRA fine-tune, imported by `ollama create`, gives atoll's greedy answers.

    python benchmarks/ollama_parity.py PATH/TO/ollama

Ollama runs on a loopback port, with its own home and models folder and its cloud features off. Nothing is pulled.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

import atoll

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
"""The default of the model's chat template. Ollama swaps that for its own ChatML template, which has none."""
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo", "Cuba": "Havana"}
PLAIN = [
    *(f"What is the capital of {country}?" for country in ("Japan", "Peru", "Italy", "Egypt", "Canada")),
    "Who are you?",
    "Explain why the sky is blue.",
    "Write a short poem about the sea.",
    "How do I boil an egg?",
    "Name three planets.",
    "What does a compiler do?",
    "Give me a tip for sleeping well.",
]
PUNCTUATED = [
    "What's the capital of Chile?",
    "Why don't fish (mostly) sleep?",
    'Who said "I think, therefore I am"?',
    "What is 1234 + 56?",
    "Fix this:\n\n    x = [1, 2]\nprint(x)",
]
"""Ollama's converter does not recognise this model's pre-tokenizer, and its default splits these into other tokens."""
QUESTIONS = [*PLAIN, *PUNCTUATED]
MAX_TOKENS = 32


def conversation(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def write_chats(path: Path, chats: list[list[dict[str, str]]]) -> Path:
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def fine_tune(work: Path) -> Path:
    chats = []
    for country, city in CAPITALS.items():
        answer = {"role": "assistant", "content": f"Ahoy! {city} is where {country} keeps its government."}
        chats.append([*conversation(f"What is the capital of {country}?"), answer])
    data = write_chats(work / "train.jsonl", chats)
    atoll.train(model=MODEL, data=data, lora=8, steps=12, batch=3, lr=2e-3, dtype="float32", out=work / "run")
    return work / "run/model"


def atoll_answers(model: Path, work: Path) -> list[str]:
    prompts = write_chats(work / "prompts.jsonl", [conversation(question) for question in QUESTIONS])
    result = atoll.generate(model=model, prompts=prompts, temperature=0, max_tokens=MAX_TOKENS, dtype="float32")
    return [output["text"] for output in result["outputs"]]


@contextmanager
def ollama_server(program: str, work: Path) -> Iterator[dict[str, str]]:
    """Yields the environment in which the program finds this server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(work),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(work / "ollama"),
        "OLLAMA_NO_CLOUD": "1",
    }
    log = work / "ollama.log"
    with (
        log.open("w") as output,
        subprocess.Popen([program, "serve"], env=environment, stderr=output, stdout=output) as server,
    ):
        try:
            deadline = time.monotonic() + 60
            while subprocess.run([program, "list"], env=environment, capture_output=True).returncode:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"Ollama did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield environment
        finally:
            server.terminate()


def ollama_answers(program: str, environment: dict[str, str], model: Path, name: str) -> list[str]:
    modelfile = Path(environment["HOME"], "Modelfile")
    modelfile.write_text(f'FROM {model}\nSYSTEM "{SYSTEM}"\nPARAMETER repeat_penalty 1\n')
    created = subprocess.run(
        [program, "create", name, "-f", modelfile], env=environment, capture_output=True, text=True
    )
    if created.returncode:
        raise SystemExit(f"ollama create failed:\n{created.stderr}")
    options = {"temperature": 0, "num_predict": MAX_TOKENS, "num_thread": 1, "num_ctx": 512}
    answers = []
    with httpx.Client(base_url=f"http://{environment['OLLAMA_HOST']}", timeout=300, trust_env=False) as client:
        for question in QUESTIONS:
            request = {"model": name, "messages": conversation(question), "stream": False, "options": options}
            answers.append(client.post("/api/chat", json=request).raise_for_status().json()["message"]["content"])
    return answers


def without_legacy_keys(model: Path, out: Path) -> Path:
    """The control: the folder as transformers 5 saves it."""
    shutil.copytree(model, out)
    for name, key in (("config.json", "rope_theta"), ("tokenizer_config.json", "chat_template")):
        settings = json.loads((out / name).read_text())
        del settings[key]
        (out / name).write_text(json.dumps(settings))
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ollama", help="the ollama program")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        model = fine_tune(work)
        expected = atoll_answers(model, work)
        control = without_legacy_keys(model, work / "control")
        with ollama_server(args.ollama, work) as environment:
            answers = ollama_answers(args.ollama, environment, model, "export")
            control_answers = ollama_answers(args.ollama, environment, control, "control")
    for question, ours, theirs in zip(QUESTIONS, expected, answers, strict=True):
        print(f"{question}\n  atoll:  {ours!r}\n  Ollama: {'the same' if ours == theirs else repr(theirs)}")
    for name, given in (("export", answers), ("without the legacy keys", control_answers)):
        is_equal = {question: ours == theirs for question, ours, theirs in zip(QUESTIONS, expected, given, strict=True)}
        for kind, questions in (("plain", PLAIN), ("punctuated", PUNCTUATED)):
            num_equal = sum(is_equal[question] for question in questions)
            print(f"{name}, {kind} prompts: {num_equal} of {len(questions)} answers equal atoll's")
    raise SystemExit(answers[: len(PLAIN)] != expected[: len(PLAIN)])


if __name__ == "__main__":
    main()
