"""The rules, on simulated recordings."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from simulated import BYTE_S, BYTES, EPOCH, TOKEN_S, Simulation, named

from atoll.diagnose.analysis import Analysis, StepGatherer
from atoll.diagnose.entries import BandwidthSample, Incident
from atoll.diagnose.eviction import EvictionRule
from atoll.diagnose.failure_classes import classify
from atoll.diagnose.slow_episodes import StepObservation

seeded = settings(derandomize=True, max_examples=30, deadline=None)


def found(*arguments, **options):
    return Simulation(*arguments, **options).analysis().findings()


@seeded
@given(st.integers(1, 9), st.integers(), st.booleans())
def test_a_healthy_run_has_no_finding(size, seed, all_pairs):
    assert not found(size, steps=150, seed=seed, all_pairs=all_pairs)


@seeded
@given(st.data(), st.integers(2, 9), st.floats(2.5, 8), st.sampled_from([1, 7, 30]), st.booleans())
def test_a_slow_island_is_named_alone_whether_or_not_rows_move(data, size, factor, start, moves_rows):
    slow = data.draw(st.integers(0, size - 1))
    (finding,) = found(size, compute={slow: factor}, during=range(start, 99), moves_rows=moves_rows)
    assert (finding.kind, finding.island, finding.ongoing) == ("slow_compute", f"i{slow}", True)
    assert abs(finding.first_step - start) <= 1
    assert finding.last_step >= 57
    assert ("Samples were moved" in finding.evidence) == moves_rows


@pytest.mark.parametrize(
    "fault",
    [{"compute": {1: 4}}, {"compute": {1: 4}, "moves_rows": True}, {"data_s": {1: 0.5}}, {"links": {(2, 1): 30}}],
)
def test_the_cost_is_what_the_run_took_over_a_healthy_one(fault):
    healthy_s, faulty_s = (sum(steps[0].seconds for steps in Simulation(4, **f).rounds()) for f in ({}, fault))
    (finding,) = found(4, **fault)
    assert finding.cost_s == pytest.approx(faulty_s - healthy_s, rel=0.3)


def test_a_slowdown_of_all_blames_nobody_and_nor_does_a_pause():
    assert not found(4, compute=dict.fromkeys(range(4), 5))
    assert not found(4, compute={2: 5}, during=range(20, 22))


def test_a_lone_island_is_compared_with_its_past():
    assert named(found(1, compute={0: 4})) == {("slow_compute", "i0")}


def test_unlike_machines_differ_by_design_unless_the_others_wait():
    unlike = {"compute": {1: 4}, "hardware": {1: "laptop"}, "during": range(-5, 99)}
    assert not found(3, moves_rows=True, **unlike)
    assert named(found(3, **unlike)) == {("slow_compute", "i1")}


def test_waiting_for_a_core_is_excused_as_far_as_the_runs_own_islands_explain_it():
    def findings(queued):
        simulation, analysis = Simulation(3, compute={1: 1 + queued}), Analysis()
        for seat in simulation.seats():
            analysis.add_entry(replace(seat, host="one", cores=[0, 1]))
        for steps in simulation.rounds():
            if steps[1].step >= 20:
                steps[1].cpu_s = steps[1].pass_s / (1 + queued)
                steps[1].queued_s = steps[1].pass_s - steps[1].cpu_s
            analysis.observe(steps)
        return analysis.findings()

    assert not findings(1.2)
    assert "Other programs" in findings(4)[0].advice


def test_an_episode_that_has_ended_keeps_its_steps():
    (finding,) = found(3, compute={2: 4}, during=range(10, 30))
    assert (finding.first_step, finding.last_step, finding.ongoing) == (10, 29, False)


def test_one_step_that_stood_still_is_a_hang():
    assert named(found(3, compute={2: 30}, during=range(20, 21))) == {("hang", "i2")}


ROW, COLUMN = {(2, i): 20 for i in range(5)}, {(i, 2): 20 for i in range(5)}


@pytest.mark.parametrize(
    ("links", "island", "peer", "words"),
    [
        ({(2, 0): 20}, "i2", "i0", "from i2 to i0"),
        ({(3, 0): 20, (0, 3): 20}, "i3", "i0", "link from"),
        (ROW, "i2", None, "outgoing"),
        (COLUMN, "i2", None, "incoming"),
        (ROW | COLUMN, "i2", None, "its machine"),
        ({(i, j): 20 for i in range(5) for j in range(5)}, None, None, "no island stands out"),
    ],
)
def test_the_delay_matrix_tells_a_link_from_a_sender_and_a_receiver(links, island, peer, words):
    (finding,) = found(5, links=links, all_pairs=True)
    assert (finding.kind, finding.island, finding.peer) == ("slow_link", island, peer)
    assert words in finding.evidence


@pytest.mark.parametrize(("slow", "island"), [(ROW, "i2"), ({(i, 1): 20 for i in range(5)}, "i1")])
def test_bandwidth_tests_tell_what_a_ring_cannot(slow, island):
    analysis = Simulation(4, links={(2, 1): 20}).analysis()
    for pair in ((i, j) for i in range(4) for j in range(4) if i != j and {i, j} & {1, 2}):
        analysis.add_entry(
            BandwidthSample(f"i{pair[0]}", f"i{pair[1]}", EPOCH, 60, BYTES, BYTES * BYTE_S * slow.get(pair, 1))
        )
    assert [(finding.island, finding.peer) for finding in analysis.findings()] == [(island, None)]


def test_a_link_that_was_always_slow_is_found_by_comparison_or_by_its_share_of_the_step():
    always = range(99)
    assert named(found(4, links={(3, 2): 10}, during=always)) == {("slow_link", "i3")}
    assert named(found(2, links={(0, 1): 40, (1, 0): 40}, during=always)) == {("slow_link", "i1")}
    assert not found(2, links={(0, 1): 4, (1, 0): 4}, during=always)


def test_a_long_round_trip_is_a_slow_link():
    (finding,) = found(4, all_pairs=True, round_trips_s={frozenset((1, i)): 0.1 for i in (0, 2, 3)})
    assert (finding.kind, finding.island) == ("slow_link", "i1")
    assert "round trip" in finding.evidence


def test_faults_at_once_are_all_named():
    findings = found(8, compute={1: 3, 6: 5}, data_s={2: 0.3}, links={(5, 4): 25})
    assert named(findings) == {("slow_compute", "i1"), ("slow_compute", "i6"), ("slow_data", "i2"), ("slow_link", "i5")}


def accounts(size, *said):
    analysis = Simulation(size, steps=10).analysis()
    for observer, what, island, *text in said:
        analysis.add_entry(Incident(what, f"i{island}", f"p{island}", EPOCH, 10, f"i{observer}", *text))
    return analysis.findings()


@pytest.mark.parametrize(
    ("size", "said", "wanted"),
    [
        (3, [(0, "closed", 2), (1, "closed", 2)], {("crash", "i2")}),
        (3, [(0, "closed", 2), (2, "low_memory", 2)], {("out_of_memory", "i2")}),
        (3, [(2, "low_memory", 2)], set()),
        (3, [(0, "stuck", 2), (0, "closed", 2), (2, "vanished", 2)], {("hang", "i2")}),
        # What an island says when it wakes, or while it is cut off.
        (3, [(0, "frozen", 0), (0, "closed", 1), (0, "closed", 2)], {("hang", "i0")}),
        (3, [(0, "silent", 1), (0, "silent", 2)], {("hang", "i0")}),
        (3, [(0, "silent", 1), (0, "silent", 2), (1, "silent", 0), (2, "silent", 0)], {("hang", "i0")}),
        (2, [(0, "silent", 1), (1, "silent", 0)], {("hang", "i1")}),
        (2, [(0, "frozen", 0), (1, "frozen", 1)], set()),
        (3, [(0, "closed", 1), (0, "closed", 2)], {("crash", "i1"), ("crash", "i2")}),
    ],
)
def test_of_many_accounts_the_cause_is_kept(size, said, wanted):
    assert named(accounts(size, *said)) == wanted


def test_one_specific_error_outweighs_what_the_others_saw():
    ecc = (3, "failed", 3, "failed: RuntimeError: CUDA error: uncorrectable ECC error encountered")
    (finding,) = accounts(4, *((i, "closed", 3) for i in range(3)), ecc, *((3, "silent", i) for i in range(1)))
    assert (finding.kind, finding.island, finding.failure_class) == ("crash", "i3", "infrastructure")
    assert "ECC" in finding.evidence


@pytest.mark.parametrize(
    ("error", "kind", "failure_class"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "out_of_memory", "framework"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", "out_of_memory", "framework"),
        ("RuntimeError: CUDA error: device-side assert triggered", "crash", "framework"),
        ("DistBackendError: NCCL error in: ProcessGroupNCCL.cpp", "crash", "infrastructure"),
        ("OSError: [Errno 28] No space left on device", "crash", "infrastructure"),
        ("ModuleNotFoundError: No module named 'einops'", "crash", "script"),
        ("AssertionError: ", "crash", "framework"),
        ("Surprise: decchi", "crash", "unknown"),
    ],
)
def test_errors_fall_into_acmes_classes(error, kind, failure_class):
    assert classify(error)[:2] == (kind, failure_class)


@pytest.mark.parametrize(
    ("spoiled", "wanted"),
    [([[1]], "i1"), ([[1], [0, 1, 2]], "i1"), ([[0, 1, 2]], None), ([[0], [1], [2]], None), ([[]], None)],
)
def test_bad_numbers_name_an_island_only_if_it_stands_out(spoiled, wanted):
    analysis = Analysis()
    for steps, culprits in zip(Simulation(3).rounds(), spoiled, strict=False):
        analysis.observe([replace(step, skipped=True, spoiled=i in culprits) for i, step in enumerate(steps)])
    assert named(analysis.findings()) == {("bad_numbers", wanted)}


@seeded
@given(st.randoms(use_true_random=False))
def test_accounts_in_any_order_make_whole_steps_and_a_missing_one_holds_up_none_for_long(draw):
    rounds, gatherer = list(Simulation(3, steps=6).rounds()), StepGatherer()
    queues, taken = [[steps[i] for steps in rounds[: 6 - (i == 2)]] for i in range(3)], []
    while queues := [queue for queue in queues if queue]:
        gatherer.add(draw.choice(queues).pop(0), 0.0)
        taken += gatherer.take(0.0)
    assert [(steps[0].step, len(steps)) for steps in taken] == [(step, 3) for step in range(1, 6)]
    assert [len(steps) for steps in gatherer.take(10.0)] == [2]
    gatherer.add(rounds[5][2], 10.0)
    assert gatherer.take(10.0) == [[rounds[5][2]]]


@pytest.mark.parametrize(
    ("moves_rows", "steps_left", "leaves"), [(False, 1000, True), (True, 1000, False), (False, 3, False)]
)
def test_an_island_steps_aside_only_if_the_run_would_end_sooner(moves_rows, steps_left, leaves):
    rule = EvictionRule("i1")
    for steps in Simulation(4, compute={1: 4}, during=range(99), moves_rows=moves_rows).rounds():
        rule.observe(StepObservation(steps), BYTES * BYTE_S)
    verdict = rule.verdict(steps_left)
    assert bool(verdict) == leaves
    if verdict:
        assert verdict == pytest.approx((4 * 1100 * TOKEN_S, 1433 * TOKEN_S), rel=0.2)


@pytest.mark.parametrize(
    ("size", "wanted"), [(2, {("crash", "i1")}), (3, {("crash", "i1"), ("hang", "i0"), ("hang", "i1")})]
)
def test_an_earlier_pause_does_not_hide_a_crash(size, wanted):
    analysis = Simulation(size, steps=40).analysis()
    for i in range(2):
        analysis.add_entry(Incident("frozen", f"i{i}", f"p{i}", EPOCH, 10, f"i{i}"))
    analysis.add_entry(Incident("closed", "i1", "p1", EPOCH, 40, "i0"))
    assert named(analysis.findings()) == wanted


def test_a_bandwidth_test_that_came_before_the_slow_step_confirms_it():
    analysis = Analysis()
    for steps in Simulation(3, steps=20, links={(2, 1): 30}).rounds():
        if steps[0].step == 20:
            analysis.add_entry(BandwidthSample("i2", "i1", EPOCH, 19, BYTES, BYTES * BYTE_S * 30))
        analysis.observe(steps)
    assert named(analysis.findings()) == {("slow_link", "i2")}


def test_a_bandwidth_test_settles_the_first_suspicion_although_later_messages_are_small():
    analysis = Analysis()
    for steps in Simulation(3, steps=12, links={(2, 0): 30}, during=range(2), all_pairs=True).rounds():
        for flow in (flow for step in steps for flow in step.flows if step.step > 1):
            flow.num_bytes, flow.seconds = 20_000, 1e-5
        analysis.observe(steps)
    assert not analysis.findings()
    assert analysis.links.peers_to_test("i0", ["i1", "i2"], is_aside=False) == (["i2", "i1"], True)
    analysis.add_entry(BandwidthSample("i2", "i0", EPOCH, 12, BYTES, BYTES * BYTE_S * 30))
    analysis.end()
    assert named(analysis.findings()) == {("slow_link", "i2")}


@pytest.mark.parametrize(("last", "wanted"), [(99, (45, True)), (22, (39, False))])
def test_an_island_that_is_too_slow_for_any_row_stays_named_until_a_trial_clears_it(last, wanted):
    analysis = Analysis()
    for steps in Simulation(3, steps=45, compute={2: 7}, during=range(20, last)).rounds():
        if steps[2].step > 21 and steps[2].step != 40:
            steps[2].tokens = 0
        analysis.observe(steps)
        assert steps[2].step != 23 or named(analysis.findings()) == {("slow_compute", "i2")}
    assert [(finding.last_step, finding.ongoing) for finding in analysis.findings()] == [wanted]
