"""`--store`: slow links, failed uploads, mistyped names, secrets, and what an earlier release stored."""

import shutil
import signal
import uuid
from functools import partial
from pathlib import Path

import pytest
import s3fs
from families import assert_same_weights, save_model
from faults import signal_at
from processes import column, events, until
from s3_mock import S3Mock

import atoll
from atoll.checkpoint import uploader
from atoll.checkpoint.remote import RemoteStore
from atoll.core.errors import AtollError, UserError
from atoll.models.loading.presets import byte_tokenizer
from atoll.training.state import TrainState

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def s3(monkeypatch):
    """With one empty bucket. This process and those that it starts use it."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    mock = S3Mock()
    for name, value in mock.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(uploader, "RETRY_DELAYS_S", (0, 0))
    s3fs.S3FileSystem.clear_instance_cache()
    mock.bucket = uuid.uuid4().hex
    mock.url = f"s3://{mock.bucket}/run"
    mock.client.create_bucket(Bucket=mock.bucket)
    yield mock
    mock.close()


@pytest.mark.slow
def test_a_checkpoint_arrives_over_a_slow_link_after_training_has_pruned_it(s3, start, train, tmp_path):
    """Its 39 MB do not fit the buffers of a copy, and the link takes nothing until the model is exported."""
    model = save_model(tmp_path / "wide", hidden_size=256, intermediate_size=2048)
    options = {"model": model, "store": s3.url, "checkpoint_every": 2, "keep_checkpoints": 2, "lr": 1e-3, "batch": 1}
    s3.uploads_flow.clear()
    s3.bytes_per_s = 200e6 / 8
    run = tmp_path / "run"
    process = start(prepare=[partial(setattr, TrainState, "spare_bytes", 0)], failure_timeout=1, **options)
    until(lambda: events(run, "exported") or not process.process.is_alive())
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-00000006", "step-00000008"]
    assert process.process.is_alive() and not s3.steps(s3.bucket)
    s3.uploads_flow.set()
    process.wait()
    assert s3.steps(s3.bucket) == [2, 8]

    # Step 2 is what training had at the time, so it leads to the same end.
    s3fs.S3FileSystem().rm(f"{s3.url}/step-00000008", recursive=True)
    s3.bytes_per_s = float("inf")
    again = train("again", **options)
    assert events(again, "resumed")[0]["step"] == 2
    assert_same_weights(again, run)


def test_a_last_upload_that_fails_once_is_retried(s3, train):
    s3.num_refusals = 1
    run = train(store=s3.url, steps=2)
    assert s3.steps(s3.bucket) == [2] and len(events(run, "retrying")) == 1


def test_a_last_upload_that_keeps_failing_fails_the_command_and_the_same_command_mends_it(s3, train, tmp_path):
    s3.num_refusals = 99
    with pytest.raises(AtollError, match=r"Access Denied.*Run the same command to upload") as failure:
        train(store=s3.url, steps=2)
    assert failure.value.exit_code == 1 and not s3.steps(s3.bucket)
    assert (tmp_path / "run/model/config.json").exists()
    s3.num_refusals = 0
    for _ in range(2):
        assert column(train(store=s3.url, steps=2), "step") == [1, 2]
        assert s3.steps(s3.bucket) == [2]


def test_a_stop_signal_does_not_cut_the_upload_short(s3, start, tmp_path):
    s3.uploads_flow.clear()
    process = start(store=s3.url, prepare=[signal_at(3, signal.SIGTERM)]).wait_for("Waiting for the last transfers")
    s3.uploads_flow.set()
    process.wait(143)
    assert s3.steps(s3.bucket) == [3]


def test_a_failed_upload_in_mid_run_is_a_warning(s3, train):
    s3.num_refusals = 1 + len(uploader.RETRY_DELAYS_S)
    run = train(store=s3.url, checkpoint_every=2, steps=3)
    assert s3.steps(s3.bucket) == [3] and "Training goes on" in events(run, "warning")[0]["message"]


def test_a_mistyped_bucket_is_refused_and_not_created(s3, train, tmp_path):
    with pytest.raises(UserError, match="there is no bucket 'mistyped'"):
        train(store="s3://mistyped/run")
    assert "mistyped" not in [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"]]
    assert not column(tmp_path / "run")


@pytest.mark.parametrize(
    "value", ["s3:/bucket/run", Path("s3://bucket/run"), "s3:bucket", "gs//bucket", "sftp:/host/x"]
)
@pytest.mark.parametrize("option", ["store", "out"])
def test_a_mistyped_url_is_refused_and_makes_no_folder(option, value, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"--{option} looks like a mistyped URL"):
        atoll.train(**recipe, **{option: value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("verb", ["train", "rl"])
@pytest.mark.parametrize(
    "options",
    [
        {"store": "https://127.0.0.1:1/run?sig=SECRET"},
        {"store": "https://SECRET@127.0.0.1:1/run"},
        {"store": "simplecache::memory://key:SECRET/SECRET@bucket/run"},
        {"store": "memory://container/run;AccountKey=SECRET"},
        {"out": "memory://bucket/run?sig=SECRET"},
        {"eval_data": "https://me:SECRET@127.0.0.1:1/rows.jsonl"},
    ],
)
def test_a_secret_in_a_url_is_refused_before_anything_is_written(verb, options, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    errors = command(verb, code=2, model="tiny", **options)
    assert "would reach the run's files" in errors and "SECRET" not in errors
    assert not list(tmp_path.iterdir())


def test_a_back_ends_error_is_shown_without_the_credentials_in_it(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("403 for https://me:SECRET@account.example/run/store.json?sv=1&sig=SECRET today")

    store = RemoteStore(f"memory://{uuid.uuid4()}", 2, tmp_path, pytest.fail)
    monkeypatch.setattr(store._fs, "pipe_file", refuse)
    with pytest.raises(UserError, match=r"403 for .*account.example/run/store.json.* today") as error:
        store.claim({})
    assert "SECRET" not in str(error.value)


def test_a_run_whose_stored_config_names_a_store_that_is_now_refused_still_exports(train, command, tmp_path):
    run = train(steps=1)
    with (run / "config.toml").open("a") as file:
        file.write('store = "s3:/bucket?sig=1"\n')
    command("export", run, out=tmp_path / "exported")
    assert (tmp_path / "exported/config.json").exists()


def test_a_stored_store_resumes(train, tmp_path):
    """Two islands each uploaded a slice of step 4 when they were stopped."""
    store = shutil.copytree(STORED / "store-1", tmp_path / "store")
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    byte_tokenizer().save_pretrained(model)
    run = train(model=model, store=store)
    assert events(run, "resumed")[0]["step"] == 4
    assert column(run) == pytest.approx(column(train("alone", model=model)), rel=1e-4)
    assert sorted(path.name for path in store.glob("step-*")) == ["step-00000004", "step-00000008"]
    with pytest.raises(UserError, match="different run"):
        train("other", model=model, store=store, seed=1)
