"""What becomes of the output decides nothing for `serve` and `generate`."""

import signal
from contextlib import suppress

import httpx
import pytest
from processes import Process, as_flags, lines, until
from served import PROMPTS, write_prompts
from stop_cues import BROKEN_OUTPUTS, hanging_in, nohup


def answers(server):
    with suppress(httpx.TransportError):
        return server.complete("Hello", max_tokens=2)["usage"]["completion_tokens"] == 2
    assert server.process.is_alive()
    return False


@pytest.fixture
def start_generate(family, tmp_path):
    options = {"model": family(), "prompts": write_prompts(tmp_path / "prompts.jsonl"), "max_tokens": 4, "threads": 1}
    flags = as_flags(options | {"out": tmp_path / "answers.jsonl"})
    return lambda *prepare: Process(["generate", *flags], tmp_path / "log", prepare)


@pytest.mark.parametrize("output", BROKEN_OUTPUTS)
def test_a_server_answers_and_stops_in_order(output, serve):
    server = serve([BROKEN_OUTPUTS[output]], json=True)
    until(lambda: answers(server))
    server.signal(signal.SIGINT)
    server.wait()


def test_a_hangup_stops_a_server_in_order(serve):
    server = serve().ready()
    server.signal(signal.SIGHUP)
    server.wait()


def test_a_server_under_nohup_goes_on(serve):
    server = serve([nohup]).ready()
    server.signal(signal.SIGHUP)
    assert answers(server)
    assert "Finishing" not in server.errors


def test_generate_writes_all_answers_with_no_reader(start_generate, tmp_path):
    start_generate(BROKEN_OUTPUTS["dead_pipe"]).wait()
    assert len(lines(tmp_path, "text", "answers.jsonl")) == len(PROMPTS)


def test_generate_stops_in_a_long_forward_pass_and_resumes(start_generate, tmp_path):
    start_generate(hanging_in("atoll.serving.runner.base.PagedRunner.start", 2)).wait(143)
    start_generate().wait()
    assert len(lines(tmp_path, "text", "answers.jsonl")) == len(PROMPTS)
