"""`make demo`: runs `demo.toml`, or `demo_offline.toml` if its model cannot be downloaded."""

import sys
import tomllib
from pathlib import Path

import huggingface_hub

from atoll.cli import main

DEMO = "examples/demo.toml"
OFFLINE_DEMO = "examples/demo_offline.toml"
WEIGHTS = "model.safetensors"
HUB_TIMEOUT_S = 10


def download_weights(model: str) -> None:
    if isinstance(huggingface_hub.try_to_load_from_cache(model, WEIGHTS), str):
        return
    # One short request comes first, since a download keeps retrying for minutes.
    huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(model, "config.json"), timeout=HUB_TIMEOUT_S)
    huggingface_hub.hf_hub_download(model, WEIGHTS)


def choose_config() -> str:
    """Says what the run will do, and returns its file."""
    options = tomllib.loads(Path(DEMO).read_text(encoding="utf-8"))
    model = options["model"]
    try:
        download_weights(model)
    except Exception as error:  # The hub's client raises its own errors, the HTTP library's and the system's.
        print(f"Cannot get {model} from the Hugging Face hub ({type(error).__name__}).", file=sys.stderr)
        print("Training the built-in tiny model from random weights instead.", file=sys.stderr)
        return OFFLINE_DEMO
    print(f"Two islands teach {model} to turn requests into function calls.", file=sys.stderr)
    print(f"At the end, it shows the answers to this request before and after: {options['sample']}", file=sys.stderr)
    return DEMO


if __name__ == "__main__":
    sys.argv = ["atoll", "train", choose_config(), *sys.argv[1:]]
    print("$", *sys.argv, file=sys.stderr)
    main()
