"""Traces in the formats of the public ones, and in other units. The rows are made up."""

import json

import pytest

import atoll
from atoll import UserError
from atoll.planning.traces import TracedRequest, read_faults, read_requests

CALLS = [TracedRequest(0.0, 300, 20), TracedRequest(2.0, 40, 5)]
BURSTGPT = "Model,Request tokens,Response tokens,Total tokens,Log Type"


def table(time, first, second, counts="prompt_tokens,output_tokens"):
    return f"{time},{counts}\n{first},300,20\n{second},40,5\n"


def jsonl(first, second, **others):
    rows = [(first, 300, 20), (second, 40, 5)]
    names = ("timestamp", "input_length", "output_length")
    return "\n".join(json.dumps(dict(zip(names, row, strict=True)) | others) for row in rows)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("azure.csv", table("TIMESTAMP", "2024-05-10 00:00:01.5+00:00", "2024-05-10 00:00:03.500000+00:00")),
        ("burstgpt.csv", f"Timestamp,{BURSTGPT}\n5,GPT-4,300,20,320,API log\n7,GPT-4,40,5,45,API log\n"),
        (
            "burstgpt3.csv",
            f"Timestamp,Session ID,Elapsed time,{BURSTGPT}\n5.0,,9,A,300,20,320,API log\n7.0,,1,A,40,5,45,API log\n",
        ),
        ("mooncake.jsonl", jsonl(0, 2000, hash_ids=[0, 1])),
        ("bailian.jsonl", jsonl(61.5, 63.5, chat_id=1, parent_chat_id=-1, hash_ids=[0])),
        ("vidur.csv", table("arrived_at", 0.0, 2.0, "num_prefill_tokens,num_decode_tokens")),
        ("named.csv", table("Arrival time (ms)", 1000, 3000)),
        ("named.csv", table("timestamp_us", 0, 2_000_000)),
        ("named.csv", table("time_s", 0, 2, "input_length,output_length")),
        *[("unix.csv", table("timestamp", 1_715_000_000 * n, 1_715_000_002 * n)) for n in (1, 10**3, 10**6, 10**9)],
        ("two.csv", "seconds,start_time,input_tokens,output_tokens\n0,9,300,20\n2,9,40,5\n"),
    ],
)
def test_the_same_requests_in_every_format(name, text, write):
    notes = []
    assert read_requests(str(write(name, text)), notes) == [pytest.approx(call, abs=1e-5) for call in CALLS]
    assert not notes


@pytest.mark.parametrize(
    ("name", "text", "doubt"),
    [
        ("a.jsonl", jsonl(0, 2), "Mooncake counts milliseconds"),
        ("a.csv", table("timestamp", 0, 2000), "only every 2,000 s"),
        ("a.csv", table("timestamp", 45246.76096, 45246.76098), "a spreadsheet's dates"),
    ],
)
def test_a_doubtful_unit_is_refused(name, text, doubt, write):
    with pytest.raises(UserError, match=f"'timestamp' have no unit.*{doubt}.*time_ms"):
        read_requests(str(write(name, text)))


def test_a_plan_says_which_unit_it_assumed(llamas, write):
    result = atoll.plan(model=llamas["8b"], hardware="h100", requests=write("a.csv", table("timestamp", 0, 2)))
    assert any("read as seconds: 2 requests in 2.0 s" in note for note in result["notes"])


def faults(write, header, start, end):
    return read_faults(str(write("faults.csv", f"{header}\n{start},fault_start,a\n{end},fault_end,a\n")), None)


@pytest.mark.parametrize(
    ("header", "start", "end"),
    [
        ("event_time,event_type,node_id", 1, 1.5),
        ("event_time,event_type,node_id", 1_715_000_000, 1_715_043_200),
        ("event_time,event_type,node_id", "2024-05-10T00:00:00Z", "2024-05-10T12:00:00Z"),
        ("timestamp,event,hostname", 1_715_000_000_000, 1_715_043_200_000),
        ("Time (min),Event,Machine ID", 0, 720),
    ],
)
def test_the_same_fault_in_every_unit(header, start, end, write):
    assert faults(write, header, start, end).length_s == pytest.approx(12 * 3600)


def test_seconds_are_not_taken_for_days(write):
    with pytest.raises(UserError, match="In days, they would cover 118 years"):
        faults(write, "event_time,event_type,node_id", 0, 43200)


@pytest.mark.parametrize("options", [{"lora": 16}, {"optimizer": "zo"}])
def test_a_plan_for_fine_tuning_asks_for_its_length(options, llamas):
    with pytest.raises(UserError, match=r"--data FILE, or --tokens"):
        atoll.plan(model=llamas["8b"], hardware="h100", **options)
