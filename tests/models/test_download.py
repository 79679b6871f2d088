"""Hub models from a mock hub on loopback: gated ones, and mirrors that serve files but no listing."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from families import tiny_model
from gguf_models import save_gguf

from atoll import UserError
from atoll.models.loading import hub, source
from atoll.models.loading.presets import byte_tokenizer

NAME = "owner/model"
COMMIT = "a" * 40
ALL_ROUTES = ("info", "tree")


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        path = self.path.partition("?")[0]
        files = {str(each.relative_to(state.folder)): each for each in state.folder.rglob("*") if each.is_file()}
        if NAME not in path:
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/") and ("tree" if "/tree/" in path else "info") not in state.routes:
            self.reply(404)
        elif "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": files[name].stat().st_size, "oid": "0"} for name in files]
            self.reply(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif state.gate:
            self.reply(state.gate, headers={"X-Error-Code": "GatedRepo"})
        elif file := files.get(path.partition("/resolve/")[2].partition("/")[2]):
            body = file.read_bytes()
            self.reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'})
        else:
            self.reply(404, headers=state.missing_headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    folder = tmp_path / "repository"
    tiny_model().save_pretrained(folder, max_shard_size="40KB")
    byte_tokenizer().save_pretrained(folder)
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHub)
    server.state = SimpleNamespace(folder=folder, routes=(), gate=None, missing_headers={})
    endpoint = f"http://127.0.0.1:{server.server_port}"
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server.state
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("routes", "missing_headers"), [(ALL_ROUTES, {}), ((), {}), (("info",), {"X-Error-Code": "EntryNotFound"})]
)
def test_a_model_loads_with_or_without_a_listing(routes, missing_headers, mock_hub):
    mock_hub.routes = routes
    mock_hub.missing_headers = missing_headers
    (mock_hub.folder / "preprocessor_config.json").write_text("{}")
    assert not list(source.resolve(NAME, weights=False).glob("*.safetensors"))
    folder = source.resolve(NAME)
    assert {path.name for path in folder.iterdir()} == {path.name for path in mock_hub.folder.iterdir()}
    assert hub.commit_of(NAME, folder) == COMMIT
    torch.testing.assert_close(source.load_model(folder).state_dict(), tiny_model().state_dict())


@pytest.mark.parametrize("routes", [ALL_ROUTES, ()])
def test_the_template_for_tools_is_fetched_and_stays_usable_offline(routes, mock_hub, monkeypatch):
    mock_hub.routes = routes
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": "{{ 'plain' }}", "tool_use": "{{ 'tools' }}"}
    tokenizer.save_pretrained(mock_hub.folder)
    folder = source.resolve(NAME)
    assert source.load_tokenizer(folder).chat_template == tokenizer.chat_template
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert source.resolve(NAME, trust_remote_code=True) == folder


def test_code_is_fetched_without_a_listing_only_if_trusted(mock_hub):
    path = mock_hub.folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": {"AutoModel": "modeling_own.Own"}}))
    (mock_hub.folder / "modeling_own.py").write_text("from .layers import Own\n")
    (mock_hub.folder / "layers.py").write_text("class Own: ...\n")
    assert not list(source.resolve(NAME).glob("*.py"))
    trusted = source.resolve(NAME, trust_remote_code=True)
    assert {path.name for path in trusted.glob("*.py")} == {"modeling_own.py", "layers.py"}


@pytest.mark.parametrize("routes", [ALL_ROUTES, ()])
@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_says_log_in(status, routes, mock_hub):
    mock_hub.routes = routes
    mock_hub.gate = status
    with pytest.raises(UserError, match=r"owner/model is a gated model\. Log in"):
        source.resolve(NAME)


def test_a_mistyped_name_is_not_called_gated(mock_hub):
    with pytest.raises(UserError, match=r"the hub did not give it.*Check the name"):
        source.resolve("owner/typo")


@pytest.fixture
def gguf_hub(mock_hub):
    shutil.rmtree(mock_hub.folder)
    save_gguf(mock_hub.folder / "model-F32.gguf")
    mock_hub.routes = ALL_ROUTES
    return mock_hub


def test_a_gguf_model_is_named_by_file_or_quantization_and_stays_usable_offline(gguf_hub, monkeypatch):
    only = source.resolve(NAME)
    save_gguf(gguf_hub.folder / "half" / "model-BF16.gguf", dtype=torch.bfloat16)
    save_gguf(gguf_hub.folder / "model.F16.gguf", dtype=torch.float16)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(gguf_hub.folder.parent / "another cache"))
    with pytest.raises(UserError, match=r"several GGUF models: half/model-BF16\.gguf, model-F32"):
        source.resolve(NAME)
    with pytest.raises(UserError, match="no GGUF file for Q4_K_M"):
        source.resolve(f"{NAME}:Q4_K_M")
    dtypes = {f"{NAME}:f16": torch.float16, f"{NAME}/half/model-BF16.gguf@{COMMIT}": torch.bfloat16}
    folders = {name: source.resolve(name) for name in dtypes}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert source.load_config(only).dtype == torch.float32
    for name, dtype in dtypes.items():
        assert hub.commit_of(name, folders[name]) == COMMIT
        assert source.resolve(hub.at_commit(name, COMMIT)) == folders[name]
        assert source.load_config(folders[name]).dtype == dtype


def test_a_mirror_without_a_listing_serves_a_gguf_file_by_name(gguf_hub):
    gguf_hub.routes = ()
    with pytest.raises(UserError, match="name the file"):
        source.resolve(f"{NAME}:F32")
    assert source.weight_files(source.resolve(f"{NAME}/model-F32.gguf"))
