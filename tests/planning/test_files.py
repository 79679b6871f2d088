"""Hardware files and traces, as people write them."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll import UserError
from atoll.planning.hardware.file import read_hardware
from atoll.planning.hardware.machines import DAY_S
from atoll.planning.hardware.probed import read_probe
from atoll.planning.traces import TracedRequest, read_faults, read_requests

HERE = Path(__file__).parent
REQUESTS = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-02 03:04:05.5,300,20\n2024-01-02 03:04:07.0000000,40,5\n"
SPOT = "0,add,a\n0,add,b\n5000,remove,a\n7000,add,c\n9000,remove,b\n10000,remove,c\n"


def spellings(text):
    return [
        "\ufeff" + text.replace("\n", "\r\n"),
        text.replace(",", ";"),
        text.replace(",", "\t"),
        text.replace(",", ", "),
        text.upper(),
        f"My trace\n\n{text}\n,,\n",
    ]


@pytest.mark.parametrize(
    "text", [REQUESTS, *spellings(REQUESTS), "time,prompt_tokens,output_tokens\n9.5,40,5\n8,300,20"]
)
def test_requests(text, write):
    assert read_requests(str(write("trace.csv", text))) == [TracedRequest(0.0, 300, 20), TracedRequest(1.5, 40, 5)]


@pytest.mark.parametrize("text", [SPOT, *spellings(SPOT), f"milliseconds,event,node\n{SPOT}"])
def test_spot_instances_take_each_others_places(text, write):
    faults = read_faults(str(write("spot.csv", text)), None)
    assert (faults.machines, faults.length_s, faults.is_spot) == (2, 10, True)
    assert faults.downtime == {0: [(5, 7), (10, 10)], 1: [(9, 10)]}


def test_faults_that_overlap_are_one_absence(write):
    events = [
        ("b", 1, "end"),
        ("a", 2, "start"),
        ("a", 3, "start"),
        ("a", 4, "end"),
        ("a", 5, "end"),
        ("b", 6, "start"),
    ]
    rows = [{"node_id": node, "event_time": day, "event_type": f"fault_{kind}"} for node, day, kind in events]
    faults = read_faults(str(write("faults.json", json.dumps(rows))), 9)
    assert (faults.machines, faults.length_s) == (9, 5 * DAY_S)
    assert faults.downtime == {0: [(0, 0), (5 * DAY_S, 5 * DAY_S)], 1: [(DAY_S, 4 * DAY_S)]}


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_requests, "", "holds no request"),
        (read_requests, "a,b\n1,2\n", "the columns must be TIMESTAMP"),
        (read_requests, REQUESTS.replace("2024-01-02 03:04:05.5", "01/02/2024"), "line 2: the time '01/02/2024'"),
        (read_requests, REQUESTS.replace("300", "1.200"), "line 2: the count of tokens '1.200'"),
        (read_requests, REQUESTS.replace("300", "-3"), "must be a number from 0"),
        (read_requests, REQUESTS.replace("300", ""), "ContextTokens is empty"),
        (read_requests, REQUESTS + "17,1,1\n", "line 4: dates and numbers"),
        (read_faults, SPOT + "11000,remove,z\n", "line 7: 'z' is removed, but was not added"),
        (read_faults, SPOT + "11000,melt,z\n", "line 7: the event 'melt'"),
        (read_faults, SPOT + "11000,fault_start,z\n", "mixes faults with spot"),
        (read_faults, "0,add,a\n", "covers no time"),
        (read_faults, f"time,event,node\n{SPOT}", "in days"),
    ],
)
def test_a_bad_trace_names_its_cause(read, text, message, write):
    with pytest.raises(UserError, match=message):
        read(str(write("trace.csv", text)), *[None] * (read is read_faults))


@given(
    st.lists(
        st.sampled_from([*'0159.,;"\n\0 -e', "add", "remove", "nan", "seconds,event,node\n", REQUESTS]), max_size=20
    )
)
def test_any_text_is_a_trace_or_an_error(tmp_path_factory, parts):
    (path := tmp_path_factory.mktemp("any") / "trace.csv").write_text("".join(parts))
    for read in (lambda: read_faults(str(path), None).length_s > 0, lambda: read_requests(str(path))[0].time_s == 0):
        try:
            assert read()
        except UserError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    "text",
    [
        'card = "rtx4090"\ncount = 2\nnetwork = "80 Gbit/s"',
        '\ufeff[[Machines]]\r\nCARD = "RTX 4090"\r\nCount = 2\r\nnetwork = "10GB/s"',
        '[machines]\ncard = "rtx-4090"\ncount = 2\nnetwork = "80000 Mbps"',
    ],
)
def test_hardware(text, write):
    (group,) = read_hardware(write("hardware.toml", text), "auto").groups
    assert (group.devices, group.machine.memory_bytes, group.machine.inter_node.bytes_per_s) == (8, 24e9, 1e10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('card = "h100"\nnetwork = 400', "network cannot be '400'. Give a bandwidth in bits or in bytes"),
        ('card = "h100"\nnetwork = "400 gb/s"', "Give a bandwidth in bits or in bytes"),
        ('card = "h100"\nnetwrok = "1 GB/s"', "Did you mean network"),
        ('card = "h100"\ncount = 0', "count cannot be '0'"),
        ('card = "tpu"', "there is no card tpu"),
        ('memory = "8GB"', "needs a card, a probe, or all of"),
        ('[[machines]]\ncard = "h100"\ntopology = "rail-only"', "topology belongs above the first"),
        ('card = "h100"\nname = "a\\nrm -rf x"', "name cannot be"),
        ('probe = "missing.json"', "Cannot read"),
        ("machines = 4", "Give their number as count"),
        ('format = 2\ncard = "h100"', "has format 2"),
    ],
)
def test_bad_hardware_names_its_cause(text, message, write):
    with pytest.raises(UserError, match=message):
        read_hardware(write("hardware.toml", text), "auto")


def test_the_example_and_a_stored_probe_open():
    assert read_hardware(HERE.parents[1] / "examples/hardware/two_sites.toml", "auto").devices == 20
    assert read_probe(HERE / "stored" / "probe.json", "auto").groups[0].machine.is_cpu
