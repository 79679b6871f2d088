"""Sites with data of their own, as real processes."""

import json
import signal

import pytest
import torch
from families import assert_same_weights
from faults import hold_at, machine, signal_at
from processes import column, events, free_address, lines, until
from results import wait
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll import UserError
from atoll.data.prepare import ReadOptions, prepare


@pytest.fixture
def files(tmp_path):
    """Three sites' files. Each has four rows, so that a step takes them all."""
    paths = [tmp_path / f"secret-{word}.jsonl" for word in ("apple", "banana", "cherry")]
    for path in paths:
        rows = [{"prompt": f"Say {count}", "completion": path.stem[7:] * count} for count in range(1, 5)]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return paths


@pytest.fixture
def sites(start, files):
    def sites(count, name="site", cues=None, own=None, **options):
        address, cues, own = free_address(), cues or {}, own or {}
        options = {"min_islands": count} | options
        first = start(f"{name}0", cues.get(0, ()), data=files[0], listen=address, name="s0", **options)
        joining = {"join": address}
        return [
            first,
            *(
                start(f"{name}{i}", cues.get(i, ()), data=files[i], name=f"s{i}", **joining, **own.get(i, {}))
                for i in range(1, count)
            ),
        ]

    return sites


def stock_loss(model, corpus):
    total = 0
    for index in range(len(corpus)):
        ids, scored = map(torch.from_numpy, corpus[index])
        total = total + model(ids[None], labels=torch.where(scored, ids, -100)[None]).loss * scored.sum()
    return total / corpus.stats.scored_tokens


def test_averaging_equals_stock_transformers_site_by_site(sites, files, model, tmp_path):
    options = {"optimizer": "sgd", "lr": 0.3, "clip": 0, "schedule": "constant", "warmup": 0, "steps": 3}
    wait(sites(2, own={1: {"site_weight": 3, "eval_data": files[1]}}, sync="fedavg", sync_every=2, **options))
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    corpora = [prepare(str(path), tokenizer, ReadOptions(seq_len=256)) for path in files[:2]]
    common = torch.nn.utils.parameters_to_vector(stock.parameters()).detach()
    for _ in range(3):
        ends = []
        for corpus in corpora:
            torch.nn.utils.vector_to_parameters(common.clone(), stock.parameters())
            optimizer = torch.optim.SGD(stock.parameters(), lr=0.3)
            for _ in range(2):
                optimizer.zero_grad()
                stock_loss(stock, corpus).backward()
                optimizer.step()
            ends.append(torch.nn.utils.parameters_to_vector(stock.parameters()).detach())
        common = 0.25 * ends[0] + 0.75 * ends[1]
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "site0/model")
    torch.testing.assert_close(torch.nn.utils.parameters_to_vector(trained.parameters()), common, rtol=0, atol=1e-5)
    assert column(tmp_path / "site0", "eval_loss")[-1] == pytest.approx(
        stock_loss(trained, corpora[1]).item(), rel=1e-4
    )
    assert column(tmp_path / "site1", "tokens")[-1] == 3 * 2 * sum(corpus.stats.tokens for corpus in corpora)


def test_islands_of_one_site_share_its_weight_and_its_held_out_rows(sites, files, tmp_path):
    options = {"sync": "fedavg", "sync_every": 1, "optimizer": "sgd", "lr": 0.3, "steps": 3, "eval_every": 1}
    own = {"eval_data": files[1]}
    wait(sites(2, "one", own={1: own}, **options))
    wait(sites(2, "two", own={1: own | {"islands": 2}}, **options | {"min_islands": 3}))
    assert column(tmp_path / "two0", "islands") == [3] * 3 and len(column(tmp_path / "two0", "eval_loss")) == 4
    assert column(tmp_path / "two0", "eval_loss") == pytest.approx(column(tmp_path / "one0", "eval_loss"), rel=1e-4)
    assert_same_weights(tmp_path / "two0", tmp_path / "one0", 1e-5)


def test_a_warm_up_may_last_for_all_rounds(train):
    run = train(sync="fedavg", sync_every=2, steps=2, warmup=2, lr=0.001)
    assert column(run, "lr") == pytest.approx([0.0005, 0.001])


def test_error_feedback_keeps_all_that_a_site_has_not_sent(train, files, model):
    """The rate is so low that the gradient stays the same, whatever reaches the common model."""
    options = {"data": files[0], "sync": "fedavg", "sync_every": 1, "optimizer": "sgd", "steps": 4, "clip": 0}
    options |= {"lr": 1e-4, "schedule": "constant", "warmup": 0}
    start = load_file(model / "model.safetensors")

    def change(run):
        trained = load_file(run / "model/model.safetensors")
        return torch.cat([(start[name] - trained[name]).flatten() for name in start])

    whole = change(train("whole", **options))
    sent = change(run := train(sync_codec="topk", sync_feedback="plain", **options))
    kept = load_file(max(run.glob("checkpoints/*/site.safetensors")))["error"]
    assert (kept.sort().values - (whole - sent).sort().values).norm() < 0.01 * kept.norm()
    assert kept.norm() > 0.1 * whole.norm()


def test_other_data_at_the_first_site_is_another_run(train, files):
    options = {"sync": "fedavg", "sync_every": 1, "steps": 1}
    train(data=files[0], **options)
    with pytest.raises(UserError, match="holds a different run: now --data is"):
        train(data=files[1], **options)
    with pytest.raises(UserError, match="cannot change to or from a federated --sync"):
        train(data=files[0])


def test_a_run_goes_on_under_another_federated_preset(train, files):
    options = {"data": files[0], "lora": 2, "sync_every": 1}
    train(sync="fedavg", steps=2, **options)
    assert column(train(sync="cellm", sync_feedback="plain", steps=4, **options), "step") == [1, 2, 3, 4]


def test_nothing_of_a_sites_data_reaches_another(start, files, tmp_path):
    address, store = free_address(), tmp_path / "bucket"
    options = {"sync": "fedavg", "sync_every": 2, "holdout": 1, "checkpoint_every": 2, "store": store}
    first = start("site0", [hold_at(4, go := tmp_path / "go"), machine(2e-4)], data=files[0], listen=address, **options)
    until(lambda: lines(tmp_path / "site0") or not first.process.is_alive())
    assert "Add --data" in start("without", join=address).wait(2).errors
    late = start("site1", join=address, data=files[1]).wait_for("Fetching")
    go.touch()
    wait([first, late])
    assert events(tmp_path / "site1", "received") and not (tmp_path / "site1/data").exists()
    for place, other in ((tmp_path / "site0", 1), (tmp_path / "site1", 0), (store, 0)):
        contents = [path.read_bytes() for path in place.rglob("*") if path.is_file()]
        assert contents and not any(files[other].stem.encode() in content for content in contents)
    assert list(tmp_path.glob("site0/checkpoints/*/site.safetensors")) and not list(store.rglob("site.safetensors"))


@pytest.mark.parametrize("sync", ["fedfix", "fedcompass"])
def test_fast_sites_go_on_without_a_slow_one_and_through_a_death(sync, sites, tmp_path):
    run = tmp_path / "site1"
    cues = {0: [machine(1e-4), signal_at(12, signal.SIGKILL)], 1: [machine(1e-4)], 2: [machine(1e-3)]}
    first, *others = sites(3, cues=cues, sync=sync, sync_every=5, steps=16, lr=0.003)
    wait(others)
    first.wait(-signal.SIGKILL)
    assert column(run, "step") == list(range(1, 17)) and column(run, "islands")[-1] == 2
    own_steps = [load_file(max(tmp_path.glob(f"site{i}/checkpoints/*/site.safetensors")))["position"] for i in (1, 2)]
    assert sync == "fedfix" or own_steps[0] > 2 * own_steps[1] > 0
    assert column(run)[-1] < column(run)[0] - 1
    assert_same_weights(run, tmp_path / "site2")


def test_fedfix_closes_rounds_while_a_site_is_stalled(sites, tmp_path):
    cues = {1: [hold_at(1, go := tmp_path / "go")]}
    islands = sites(2, cues=cues, sync="fedfix", sync_every=2, round_seconds=0.05, failure_timeout=100)
    until(lambda: len(lines(tmp_path / "site0")) == 7 or not islands[0].process.is_alive())
    go.touch()
    wait(islands)
    assert_same_weights(tmp_path / "site0", tmp_path / "site1")


def test_sparse_adapters_resume_to_equal_bits_on_a_sixth_of_the_bytes(sites, tmp_path):
    options = {"sync": "cellm", "lora": 8, "sync_every": 2, "steps": 6, "outer_lr": 0.01}
    wait(sites(2, "clean", **options))
    wait(sites(2, cues={index: [signal_at(5, signal.SIGINT)] for index in range(2)}, **options), 130)
    wait(sites(2, **options))
    assert_same_weights(tmp_path / "site1", tmp_path / "clean0")
    dense = sum(tensor.nbytes for tensor in load_file(tmp_path / "clean1/adapter/adapter_model.safetensors").values())
    assert dense * 5 / 32 < column(tmp_path / "clean1", "bytes_sent")[-1] / 6 < dense / 5
    assert column(tmp_path / "clean0")[-1] < column(tmp_path / "clean0")[0]
