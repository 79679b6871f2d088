"""Who may do what on a server in a real process: keys, workers, HTTPS, web pages, adapters and the prefix cache."""

import datetime
import ipaddress
import re
import shlex
import signal
import ssl
import stat
from pathlib import Path

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from processes import until
from served import PROMPTS, Server, save_adapter, stock_model

from atoll.config.serve import ServeConfig
from atoll.core.errors import UserError
from atoll.serving.api.credentials import read_credentials
from atoll.serving.api.errors import ApiError
from atoll.serving.api.lora_registry import AdapterFolders
from atoll.serving.api.port import tls_context
from atoll.serving.messages import SamplingParams
from atoll.serving.router import RoutedReplica, RoutedRequest, Router

FIRST, SECOND, METRICS = "the-first-clients-key", "the-second-clients-key", "the-key-of-prometheus"
TOKEN = "the-token-of-the-workers"
KEYS = {"ATOLL_API_KEY": f"{FIRST}, {SECOND}", "ATOLL_METRICS_KEY": METRICS}


def use(server, key):
    server.http.headers["authorization"] = f"Bearer {key}"
    return server


def load(server, name, path):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def names(server):
    return [model["id"] for model in server.http.get("/v1/models").json()["data"]]


def cached(server, prompt, **fields):
    return server.complete(prompt, max_tokens=2, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"]


def write_certificate(folder, password=None):
    """For 127.0.0.1. It returns the certificate's file and the key's."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(host, critical=False).sign(key, hashes.SHA256())
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    folder.mkdir(exist_ok=True)
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    return str(folder / "cert.pem"), str(folder / "key.pem")


@pytest.fixture(scope="module")
def adapters(family, tmp_path_factory):
    """The server's working folder, and the model with each adapter. The last one lies outside that folder."""
    work = tmp_path_factory.mktemp("adapters") / "work"
    places = ["house", "a", "b", "../private"]
    return work, {place: save_adapter(work / place, family(), seed) for seed, place in enumerate(places)}


@pytest.fixture(scope="module")
def server(family, adapters):
    """With two keys, and no workers."""
    started = Server(adapters[0] / "log", (), KEYS | {"ATOLL_TOKEN": TOKEN}, model=family(), adapters="house=house")
    yield started.ready()
    errors = started.errors
    started.end()
    assert "Traceback" not in errors


def test_each_listed_key_opens_the_api_and_no_other_secret_does(server):
    keys = [FIRST, SECOND, TOKEN, METRICS, KEYS["ATOLL_API_KEY"], FIRST[:-1]]
    assert [use(server, key).http.get("/v1/models").status_code for key in keys] == [200, 200, 401, 401, 401, 401]
    assert server.http.get("/v1/models", headers={"authorization": f"Basic {FIRST}"}).status_code == 401
    assert not any(secret in server.errors for secret in (FIRST, SECOND, TOKEN, METRICS))


def test_a_server_accepts_no_worker_unless_asked(server, serve):
    serve((), {"ATOLL_TOKEN": TOKEN}, join=server.address).wait(2)
    assert "start this server with --joiners" in server.errors
    assert use(server, METRICS).metric("replicas") == 1


@pytest.mark.parametrize("asked", [{"joiners": True}, {"remote_ranks": 1, "layout": "tp=2"}])
@pytest.mark.parametrize("keys", [{}, {"ATOLL_API_KEY": f"{FIRST},{TOKEN}"}])
def test_workers_and_clients_cannot_share_a_secret(serve, asked, keys):
    errors = serve((), keys | {"ATOLL_TOKEN": TOKEN}, **asked).wait(2).errors
    assert "Set ATOLL_API_KEY to a different secret" in errors


def test_over_https_a_worker_joins_by_the_printed_command_and_a_client_cannot(serve, family, tmp_path):
    certfile, keyfile = write_certificate(tmp_path)
    server = serve((), KEYS, ssl_certfile=certfile, ssl_keyfile=keyfile, layout="tp=2", remote_ranks=1)
    server.wait_for("Waiting for")
    elsewhere = {"ATOLL_CACHE": str(tmp_path / "another machine")}
    assert "token" in serve((), elsewhere | {"ATOLL_TOKEN": FIRST}, join=server.address).wait(2).errors
    assert not list(tmp_path.glob("another machine/**/*.safetensors"))

    assignment, *command = shlex.split(re.search("ATOLL_TOKEN=.*", server.errors)[0])
    assert command == ["atoll", "serve", "--join", server.address]
    token = assignment.removeprefix("ATOLL_TOKEN=")
    joiner = serve((), elsewhere | {"ATOLL_TOKEN": token}, join=server.address)
    assert f"https://{server.address}/v1" in server.ready().errors
    with pytest.raises(httpx.TransportError):
        server.http.get("/health")
    server.http.close()
    trusting = ssl.create_default_context(cafile=certfile)
    server.http = httpx.Client(base_url=f"https://{server.address}", verify=trusting, timeout=100, trust_env=False)
    assert use(server, token).http.get("/v1/models").status_code == 401
    use(server, FIRST).assert_matches(stock_model(family()), PROMPTS[:2])
    server.signal(signal.SIGTERM)
    server.wait(0, timeout_s=20)  # The client's idle connection, which never answers close_notify, must not hold it.
    joiner.wait(0)


def test_bad_certificate_files_are_named_with_the_cause(tmp_path):
    certfile, keyfile = write_certificate(tmp_path / "good")
    for files, words in [
        ((None, keyfile), "Add --ssl-certfile"),
        ((certfile, str(tmp_path / "absent")), "Cannot read --ssl-keyfile .*absent: No such file"),
        ((str(tmp_path), keyfile), "Cannot read --ssl-certfile .* Is a directory"),
        ((keyfile, certfile), "takes a PEM certificate"),
        ((certfile, None), "--ssl-keyfile the PEM private key"),
        ((certfile, write_certificate(tmp_path / "other")[1]), "key values mismatch"),
        (write_certificate(tmp_path / "locked", b"password"), "has a password"),
    ]:
        with pytest.raises(UserError, match=words):
            tls_context(*files)
    (tmp_path / "both.pem").write_text(Path(certfile).read_text() + Path(keyfile).read_text())
    assert tls_context(str(tmp_path / "both.pem"), None)


def test_beyond_loopback_a_key_is_generated_and_kept_apart_from_the_token(monkeypatch):
    config = ServeConfig(listen="0.0.0.0:8000", joiners=True)
    credentials = read_credentials(config, "0.0.0.0:8000")
    [key] = credentials.api_keys
    said = "\n".join(credentials.notices)
    path = Path(re.search(r"API key, which is kept in (\S+)\. ", said)[1])
    assert path.read_text().strip() == key != credentials.worker_token
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert key not in said and "--join 0.0.0.0" not in said
    assert read_credentials(config, "0.0.0.0:8000") == credentials

    local = read_credentials(ServeConfig(), "127.0.0.1:8000")
    assert (local.api_keys, local.worker_token, local.notices) == ([], None, [])
    monkeypatch.setenv("ATOLL_API_KEY", " , ")
    with pytest.raises(UserError, match="holds no key"):
        read_credentials(ServeConfig(), "127.0.0.1:8000")


def test_without_a_key_only_local_names_are_answered_and_no_page(serve):
    server = serve().ready()
    for host in ("localhost", "LOCALHOST:9", "127.0.0.1:8000", "[::1]:8000", "chat.localhost"):
        assert server.http.get("/v1/models", headers={"host": host}).status_code == 200
    for host in ("page.example", "localhost.page.example:8000", "127.0.0.1.page.example", "a@localhost", "[", ""):
        for route in ("/v1/models", "/metrics", "/health"):
            assert server.http.get(route, headers={"host": host}).json()["error"]["code"] == "host_refused"
    page = {"origin": "https://page.example"}
    assert server.http.post("/v1/completions", json={"prompt": "a"}, headers=page).status_code == 403
    assert "access-control-allow-origin" not in server.http.get("/v1/models", headers=page).headers


def test_a_page_that_holds_a_key_can_call(server):
    page = {"origin": "https://page.example", "host": "models.example"}
    asked = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,content-type,x-stainless-os",
        "access-control-request-private-network": "true",
    }
    server.http.headers.pop("authorization", None)
    preflight = server.http.options("/v1/chat/completions", headers=page | asked)
    assert preflight.status_code == 200 and "access-control-allow-credentials" not in preflight.headers
    assert preflight.headers["access-control-allow-headers"] == asked["access-control-request-headers"]
    for key, stream, status in ((FIRST, False, 200), (FIRST, True, 200), ("wrong", False, 401)):
        reply = use(server, key).http.post("/v1/completions", json={"prompt": "a", "stream": stream}, headers=page)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, "*")


def test_each_key_and_each_cache_salt_has_its_own_prefix_cache(server):
    prompt = "A question that only one client has asked so far."
    assert [cached(use(server, key), prompt) for key in (FIRST, FIRST, SECOND, SECOND)] == [0, 48, 0, 48]
    assert [cached(server, prompt, cache_salt=salt) for salt in "aab"] == [0, 48, 0]
    assert cached(use(server, FIRST), prompt, cache_salt="a") == 0


def test_a_worker_keeps_the_keys_prefix_caches_apart_too(serve):
    server = serve((), KEYS | {"ATOLL_TOKEN": TOKEN}, joiners=True).ready()
    serve((), {"ATOLL_TOKEN": TOKEN}, join=server.address, prefill_workers=1)
    until(lambda: use(server, METRICS).metric("replicas") == 2)
    assert [cached(use(server, key), PROMPTS[0]) for key in (FIRST, FIRST, SECOND)] == [0, 48, 0]
    assert use(server, METRICS).metric("handed_over_bytes_total")


def test_another_keys_prompt_does_not_draw_a_request_to_its_replica():
    router = Router(print)
    members = [RoutedReplica(lambda *_: None, 1000) for _ in range(2)]
    for member in members:
        router.add_replica(member)
    for salt in (b"first", b"first", b"second"):
        router.submit([RoutedRequest([1] * 600, SamplingParams(1), lambda _: True, cache_salt=salt)])
    assert [len(member.request_ids) for member in members] == [2, 1]


def test_with_several_keys_metrics_show_a_client_only_its_own_requests(server):
    def prompt_tokens():
        return [use(server, key).metric("tokens_total", kind="prompt") for key in (FIRST, SECOND, METRICS)]

    first, second, total = prompt_tokens()
    seen = use(server, SECOND).http.get("/metrics").text
    use(server, FIRST).complete("seven b", max_tokens=1)
    assert unload(server, "absent").status_code == 404
    until(lambda: prompt_tokens() == [first + 7, second, total + 7])
    assert use(server, SECOND).http.get("/metrics").text == seen
    assert use(server, "wrong").http.get("/metrics").status_code == 401


def test_a_key_changes_and_sees_only_its_own_adapters(server, adapters):
    _, models = adapters
    assert load(use(server, FIRST), "style", "a").status_code == 200
    assert names(use(server, SECOND)) == ["m", "house"]
    assert unload(server, "style").status_code == server.http.get("/v1/models/style").status_code == 404
    for name in ("style", "1:style"):
        assert server.http.post("/v1/completions", json={"model": name, "prompt": "a"}).status_code == 404
    assert load(server, "style", "b").status_code == 200
    assert load(server, "house", "b").status_code == unload(server, "house").status_code == 403
    server.assert_matches(models["b"], PROMPTS[:1], model="style")
    assert unload(server, "style").status_code == 200
    use(server, FIRST).assert_matches(models["a"], PROMPTS[:1], model="style")
    server.assert_matches(models["house"], PROMPTS[:1], model="house")


def test_adapters_load_only_from_below_the_working_folder_and_refusals_reveal_nothing(server, adapters):
    work, _ = adapters
    private = work.parent / "private"
    (work / "link").symlink_to(private)
    (work / "dangling").symlink_to(work.parent / "absent")
    (work.parent / "way in").symlink_to(work)
    for folder in ("run", "linked file"):
        (work / folder).mkdir()
    (work / "run/adapter").symlink_to(private)
    (work / "linked file/adapter_config.json").write_bytes((private / "adapter_config.json").read_bytes())
    (work / "linked file/adapter_model.safetensors").symlink_to(private / "adapter_model.safetensors")
    outside = [private, work.parent / "absent", "../private", "a/../../private", f"{work}-sibling", "../way in/a"]
    replies = [load(use(server, SECOND), "x", path) for path in [*outside, "link", "dangling", "run", "linked file"]]
    assert {reply.status_code for reply in replies} == {403}
    assert len({reply.text for reply in replies}) == 1

    (work / "loop").symlink_to(work / "loop")
    for path in ("organisation/hub-name", "~nobody/x", "loop", "log.err", "x" * 4000):
        reply = load(server, "x", path)
        assert reply.status_code == 400 and str(work) not in reply.text
    assert "x" not in names(server)
    (work / "latest").symlink_to("a")
    for path in (work / "a", "b/../a", "latest"):
        assert load(server, "x", path).status_code == 200
    unload(server, "x")


def test_named_adapter_folders_replace_the_working_folder(adapters, tmp_path, monkeypatch):
    work, _ = adapters
    (tmp_path / "named").symlink_to(work.parent / "private")
    monkeypatch.chdir(work)
    folders = AdapterFolders((str(tmp_path / "named"), "b"))
    assert folders.resolve(str(tmp_path / "named")) == (work.parent / "private").resolve()
    assert folders.resolve("b") == (work / "b").resolve()
    with pytest.raises(ApiError):
        folders.resolve("a")
    with pytest.raises(UserError, match="absent is not a folder"):
        AdapterFolders(("absent",))
    monkeypatch.chdir("/")
    with pytest.raises(ApiError):
        AdapterFolders(()).resolve(str(work / "a"))
