import os
import random
from functools import partial
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from atoll.core.errors import PeerLost, ProtocolError, UserError
from atoll.core.files import PARTIAL, cache_dir, sha256
from atoll.net.files import fetcher, server
from atoll.net.files.fetcher import FetchResult
from atoll.net.files.server import check_file_name, file_info

WEIGHTS = random.Random(0).randbytes(700_000)
TOKENS = b"".join(token.to_bytes(4, "little") for token in random.Random(0).choices(range(500), k=100_000))
LATIN_1 = st.binary().map(lambda data: data.decode("latin-1"))


@pytest.fixture
def joiner(islands, tmp_path):
    files = {}
    for name, content in {"model/weights": WEIGHTS, "tokens": TOKENS, "empty": b""}.items():
        files[name] = tmp_path / Path(name).name
        files[name].write_bytes(content)
    islands.first = islands.add("first", offer=({}, files))
    second = islands.add("second", islands.first, offer=({}, files))
    islands.until(lambda: second.statuses and islands.first.statuses)
    contact = islands.contact(islands.first.connections.address)
    contact.fetch = partial(contact.fetch, on_event=islands.record)
    return contact


def weights(joiner):
    return {"weights": joiner.offer.files["model/weights"]}


def test_files_arrive_whole_and_only_tokens_are_compressed(joiner, islands, tmp_path, monkeypatch):
    monkeypatch.setattr(fetcher, "PROGRESS_S", 0.0)
    into = tmp_path / "into"
    fetched = joiner.fetch(joiner.offer.files, into)
    found = {str(path.relative_to(into)): path.read_bytes() for path in into.rglob("*") if path.is_file()}
    assert found == {"model/weights": WEIGHTS, "tokens": TOKENS, "empty": b""}
    assert len(WEIGHTS) < fetched.bytes_received < len(WEIGHTS) + len(TOKENS) / 2
    assert "Receiving model/weights: 0.7 of 0.7 MB." in islands.said("fetching")


def test_content_is_reused_in_another_folder(joiner, tmp_path):
    found = [joiner.fetch(weights(joiner), tmp_path / into) for into in ("one", "one", "two")]
    assert found == [FetchResult(len(WEIGHTS), 0), FetchResult(0, len(WEIGHTS)), FetchResult(0, len(WEIGHTS))]


def test_files_come_from_another_island_if_the_first_is_gone(joiner, islands, tmp_path):
    islands.first.connections.close()
    joiner.fetch(weights(joiner), tmp_path / "into")
    assert (tmp_path / "into/weights").read_bytes() == WEIGHTS and "Trying" in islands.said("warning")[0]


def test_local_content_is_found_by_hash_and_later_edits_do_not_reach_the_copy(joiner, tmp_path):
    same, other = tmp_path / "same", tmp_path / "other"
    same.write_bytes(WEIGHTS)
    other.write_bytes(WEIGHTS[::-1])
    have = [tmp_path / "absent", tmp_path, other, same]
    assert joiner.fetch(weights(joiner), tmp_path / "into", have=have) == FetchResult(0, len(WEIGHTS))
    same.write_bytes(b"edited")
    assert (tmp_path / "into/weights").read_bytes() == WEIGHTS


def test_a_damaged_cache_entry_and_a_stale_destination_are_replaced(joiner, tmp_path):
    joiner.fetch(weights(joiner), tmp_path / "into")
    for path in (tmp_path / "into/weights", cache_dir("files") / weights(joiner)["weights"].sha256):
        path.write_bytes(WEIGHTS[::-1])
    assert joiner.fetch(weights(joiner), tmp_path / "into") == FetchResult(len(WEIGHTS), 0)
    assert (tmp_path / "into/weights").read_bytes() == WEIGHTS


@pytest.mark.parametrize("damaged", [False, True])
def test_an_interrupted_transfer_goes_on_from_where_it_stopped(joiner, tmp_path, damaged, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(fetcher, "PROGRESS_S", 0.0)
    with pytest.raises(KeyboardInterrupt):
        joiner.fetch(weights(joiner), tmp_path / "into", on_event=interrupt)
    if damaged:
        next(cache_dir("files").glob(f"{PARTIAL}*")).write_bytes(bytes(1000))
    assert joiner.fetch(weights(joiner), tmp_path / "into").bytes_reused == (0 if damaged else server.CHUNK_BYTES)
    assert (tmp_path / "into/weights").read_bytes() == WEIGHTS


@pytest.mark.parametrize("content", [WEIGHTS[::-1], WEIGHTS[:9], WEIGHTS * 2], ids=["other", "shorter", "longer"])
def test_a_file_that_changed_on_the_host_is_not_accepted(joiner, tmp_path, content):
    files = weights(joiner)
    (tmp_path / "weights").write_bytes(content)
    with pytest.raises(ProtocolError, match="wrong hash"):
        joiner.fetch(files, tmp_path / "into")
    assert not (tmp_path / "into/weights").exists()


def test_only_what_is_offered_can_be_fetched(joiner, tmp_path):
    (tmp_path / "private").write_text("not for joiners")
    with pytest.raises(PeerLost, match="not on offer"):
        joiner.fetch({"private": file_info(tmp_path / "private")}, tmp_path / "into")


def test_a_joiner_is_told_if_the_run_cannot_read_its_offer(islands, tmp_path):
    with pytest.raises(UserError, match="deleted"):
        islands.contact(islands.add("first", offer=({}, {"weights": tmp_path / "deleted"})).connections.address)


@pytest.mark.parametrize("name", ["../out/x", "a/../../out/x", "{tmp}/out/x", "link/x"])
def test_nothing_is_written_outside_the_folder(joiner, tmp_path, name):
    for folder in ("into", "out"):
        (tmp_path / folder).mkdir()
    (tmp_path / "into/link").symlink_to(tmp_path / "out")
    with pytest.raises(ProtocolError, match="file name"):
        joiner.fetch({name.format(tmp=tmp_path): joiner.offer.files["tokens"]}, tmp_path / "into")
    assert not list((tmp_path / "out").iterdir())


@given(st.lists(st.sampled_from(["/", "..", ".", "\\", "\0", "a", "C:", "é", "\ud800"]) | LATIN_1).map("".join))
@example("model/model.safetensors")
@example("a" * 256)
def test_an_accepted_name_is_a_path_inside_the_folder(name):
    try:
        check_file_name(name)
    except ProtocolError:
        assert name != "model/model.safetensors"
    else:
        assert os.path.normpath(Path("/into") / name) == f"/into/{name}"
        assert b"\0" not in os.fsencode(name) and all(len(os.fsencode(part)) < 256 for part in name.split("/"))


def test_a_large_file_is_hashed_again_only_when_it_changes(tmp_path, monkeypatch):
    hashed, path = [], tmp_path / "large"
    monkeypatch.setattr("atoll.core.files._REMEMBER_BYTES", 1)
    monkeypatch.setattr("atoll.core.files.sha256", lambda path: hashed.append(path) or sha256(path))
    path.write_text("one")
    assert file_info(path) == file_info(path) and len(hashed) == 1
    path.write_text("two")
    os.utime(path, ns=(1, 1))
    assert file_info(path).sha256 == sha256(path)
