"""`make demo` takes the real model if it can be had, and otherwise the built-in one."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from hub_cache import use_hub_cache
from processes import free_address

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_without_the_hub_it_says_so_and_takes_the_preset(tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"http://{free_address()}"}
    environment["no_proxy"] = "127.0.0.1"
    command = [sys.executable, "examples/demo.py", "--help"]
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    assert "Cannot get HuggingFaceTB/SmolLM2-135M-Instruct" in finished.stderr
    assert "atoll train examples/demo_offline.toml" in finished.stderr


def test_a_model_that_was_downloaded_before_needs_no_hub(tmp_path, monkeypatch):
    repository = tmp_path / "models--HuggingFaceTB--SmolLM2-135M-Instruct"
    commit = "0" * 40
    for name, text in {"refs/main": commit, f"snapshots/{commit}/model.safetensors": ""}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    use_hub_cache(tmp_path, monkeypatch.setattr)
    monkeypatch.chdir(ROOT)
    assert runpy.run_path("examples/demo.py")["choose_config"]() == "examples/demo.toml"


def test_no_prompt_is_repeated_so_the_held_out_ones_are_new():
    prompts = [json.loads(line)["prompt"] for line in (ROOT / "examples/home_commands.jsonl").read_text().splitlines()]
    assert len(set(prompts)) == len(prompts) > 0
