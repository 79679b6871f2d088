"""Workers in processes of their own, with faults on cue."""

import signal
from functools import partial

import psutil
import pytest
from families import assert_same_weights, save_model
from namespaces import slow_link
from processes import column, events, free_address, lines, on_host, until
from rollouts import completions_of, groups_of, hold_commit, signal_at_pass, slow_from_pass

from atoll.data.order import SampleOrder
from atoll.diagnose.doctor import diagnose


def found(run):
    return {(finding.kind, finding.island) for finding in diagnose(run).findings}


def finish(*processes):
    for process in processes:
        process.wait()


def assert_as_one_process(run, alone):
    assert completions_of(run) == completions_of(alone) and max(column(run, "log_ratio")) < 1e-5
    assert_same_weights(run, alone, 2e-6)


def assert_each_prompt_once(run, steps):
    expected = [(step, row) for step in range(1, steps + 1) for row in sorted(SampleOrder(24, 3, 0).rows(step))]
    assert [(group["step"], group["row"]) for group in groups_of(run) if len(group["rewards"]) == 4] == expected


@pytest.mark.parametrize("options", [{}, {"lora": 2}, {"stream": False}], ids=str)
def test_at_staleness_0_workers_give_the_result_of_one_process(options, start_with_workers, rl, tmp_path):
    flags = {"no_stream": True} if "stream" in options else options
    finish(*start_with_workers((), (), staleness=0, holdout=4, weight_coding="fp32", **flags))
    assert_as_one_process(run := tmp_path / "run", alone := rl("alone", holdout=4, **options))
    assert column(run, "eval_reward") == column(alone, "eval_reward") and column(run, "islands") == [3] * 4
    assert {group["island"] for group in groups_of(run)} == {"w0", "w1"} and not found(run)


@pytest.mark.parametrize(("family", "layout"), [("qwen2", "tp=2"), ("gpt2", "tp=2,pp=2")])
def test_weights_reach_a_worker_of_another_layout(family, layout, start_with_workers, rl, tmp_path):
    model = save_model(tmp_path / "start", family)
    finish(*start_with_workers((), own={"layout": layout}, model=model, staleness=0, weight_coding="fp32"))
    assert_as_one_process(tmp_path / "run", rl("alone", model=model))


@pytest.mark.parametrize("staleness", [1, 3])
def test_workers_run_ahead_of_a_slow_trainer_by_the_staleness_and_no_more(
    staleness, start_with_workers, rewards, tmp_path
):
    counted = tmp_path / "counted.py"
    counted.write_text(
        f"{rewards.read_text()}\ndef score(*given):\n    open({str(tmp_path / 'calls')!r}, 'a').write('.')\n"
        "    return varied(*given)\n"
    )
    hold = [partial(hold_commit, 2, tmp_path / "go")]
    processes = start_with_workers((), prepare=hold, staleness=staleness, steps=8, reward=f"{counted}:score")
    until(lambda: (tmp_path / "go.held").exists() and len((tmp_path / "calls").read_text()) == 12 * (2 + staleness))
    (tmp_path / "go").touch()
    finish(*processes)
    lags = [group["step"] - 1 - group["version"] for group in groups_of(tmp_path / "run")]
    assert min(lags) == 0 and max(lags) == max(column(tmp_path / "run", "staleness")) == staleness
    assert max(column(tmp_path / "run", "log_ratio")) > 1e-3
    assert_each_prompt_once(tmp_path / "run", 8)


@pytest.mark.parametrize(("name", "kind"), [("SIGKILL", "crash"), ("SIGSTOP", "hang")])
@pytest.mark.parametrize("others", [[()], []], ids=["one of two", "the only one"])
def test_a_lost_worker_loses_and_doubles_no_prompt(name, kind, others, start_with_workers, rl, tmp_path):
    options = {"staleness": 0, "steps": 6, "weight_coding": "fp32", "failure_timeout": 3}
    trainer, _, *rest = start_with_workers([partial(signal_at_pass, 18, name)], *others, **options)
    finish(trainer, *rest)
    assert_each_prompt_once(run := tmp_path / "run", 6)
    assert_as_one_process(run, rl("alone", steps=6))
    assert groups_of(run)[-1]["island"] == ("w1" if others else "island-0") and found(run) == {(kind, "w0")}


def test_a_worker_that_is_killed_while_it_runs_ahead_loses_no_prompt(start_with_workers, tmp_path):
    trainer, _, other = start_with_workers([partial(signal_at_pass, 18, "SIGKILL")], (), staleness=2, steps=12)
    finish(trainer, other)
    assert_each_prompt_once(run := tmp_path / "run", 12)
    assert events(run, "lost")[0]["island"] == "w0" and max(column(run, "staleness")) <= 2


def test_a_late_worker_catches_up_and_outlasts_its_trainer(start, rl, rewards, tmp_path):
    address, run = free_address(), tmp_path / "run"
    options = {"listen": address, "staleness": 0, "steps": 8, "weight_coding": "fp32", "checkpoint_every": 2}
    holds = [partial(hold_commit, step, tmp_path / f"go{step}") for step in (3, 6)]
    first = start(holds, **(options := options | {"reward": f"{rewards}:slow"}))
    until((tmp_path / "go3.held").exists)
    worker = start(join=address, name="late")
    until(lambda: events(run, "joined"))
    (tmp_path / "go3").touch()
    until((tmp_path / "go6.held").exists)
    workers = [group["island"] for group in groups_of(run)]
    assert workers[:9] == ["island-0"] * 9 and workers[-1] == "late"
    first.signal(signal.SIGKILL)
    first.wait(-signal.SIGKILL)
    finish(start(min_islands=2, **options), worker)
    assert_as_one_process(run, rl("alone", steps=8))
    assert groups_of(run)[-1]["island"] == "late"


def test_a_local_worker_is_started_again_and_ends_with_the_run(start, tmp_path):
    run, holds = tmp_path / "run", [partial(hold_commit, 2, tmp_path / "go")]
    trainer = start(holds, islands=2, steps=6)
    until((tmp_path / "go.held").exists)

    def workers():
        return [child for child in psutil.Process(trainer.process.pid).children() if "child" in child.cmdline()[-1]]

    workers()[0].kill()
    until(lambda: len(events(run, "joined")) == 2)
    (second,) = workers()
    (tmp_path / "go").touch()
    trainer.wait()
    assert_each_prompt_once(run, 6)
    assert {group["island"] for group in groups_of(run)} == {"island-1"} and not second.is_running()


@pytest.mark.parametrize(("coding", "share", "gap"), [("int8", 0.27, 1e-3), ("sign", 0.04, 0.3)])
def test_coded_changes_are_small_and_keep_the_worker_near(coding, share, gap, start_with_workers, recipe, tmp_path):
    finish(*start_with_workers((), staleness=0, steps=8, weight_coding=coding))
    sent, whole = column(tmp_path / "run", "bytes_sent"), (recipe["model"] / "model.safetensors").stat().st_size
    assert sent[0] == 0 and 0 < sent[-1] <= 7 * share * whole
    assert 1e-6 < max(column(tmp_path / "run", "log_ratio")) < gap


def test_the_doctor_names_a_slow_worker(start_with_workers, tmp_path):
    finish(*start_with_workers((), [partial(slow_from_pass, 20, 0.1)], staleness=0, steps=8))
    assert found(tmp_path / "run") == {("slow_compute", "w1")}


@pytest.mark.timing
@pytest.mark.netns
@pytest.mark.parametrize("coding", ["auto", "fp32"])
def test_a_slow_link_gets_coarser_changes_or_else_a_finding(coding, start, tmp_path):
    token, run = {"ATOLL_TOKEN": "a secret for tests"}, tmp_path / "run"
    with slow_link(0.6) as network:
        address = f"{network.addresses[0]}:7700"
        options = {"listen": address, "min_islands": 2, "staleness": 0, "steps": 7, "weight_coding": coding}
        finish(
            start([on_host(network, 0)], token, **options),
            start([on_host(network, 1)], token, join=address, name="far"),
        )
    sent = [line["bytes_sent"] for line in lines(run)]
    assert (sent[-1] - sent[-2] < (sent[1] - sent[0]) / 3) == (coding == "auto")
    assert coding == "auto" or found(run) == {("slow_link", "far")}
    assert_each_prompt_once(run, 7)


def test_a_signal_ends_a_step_that_waits_for_a_stuck_worker(start_with_workers, tmp_path):
    trainer, _ = start_with_workers([partial(slow_from_pass, 30, 600)], staleness=0, steps=50)
    until(lambda: len(lines(tmp_path / "run")) == 2)
    trainer.signal(signal.SIGTERM)
    assert "with step 2 saved" in trainer.wait(128 + signal.SIGTERM).errors


def test_a_worker_needs_the_token(start):
    address = free_address()
    start(environment={"ATOLL_TOKEN": "a secret for tests"}, listen=address, min_islands=2).wait_for("Listening")
    assert (
        "has another token"
        in start(environment={"ATOLL_TOKEN": "another secret for tests"}, join=address).wait(2).errors
    )
