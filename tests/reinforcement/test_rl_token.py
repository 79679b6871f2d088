"""The token that `rl --listen` generates."""

import re


def test_a_generated_token_reaches_neither_the_run_folder_nor_weights_and_biases(start, tmp_path):
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "ATOLL_CACHE": str(tmp_path / "cache")}
    trainer = start(environment=environment, listen="127.0.0.1:0", steps=1, report_to="wandb").wait()
    token = re.search(r"ATOLL_TOKEN=(\w+)", trainer.errors)[1]
    stored = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    (record,) = (content for path, content in stored.items() if path.suffix == ".wandb")
    assert b"Listening on" in record  # What is printed is uploaded.
    assert [path for path, content in stored.items() if token.encode() in content] == []
