"""Odd host names, slow tokenizing, neighbouring runs and a compiler."""

import json

import psutil
import pytest
import torch
from families import assert_same_weights, stock_loss
from host_cues import HOST_NAME, fake_resolver, host_name_resolves_to, slow_tokenizing
from processes import Process, as_flags, column, events, free_address, until
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll import UserError
from atoll.data.prepare import ReadOptions, prepare
from atoll.net.address import listen_on


@pytest.mark.slow
def test_islands_join_by_ip_whatever_their_host_names_resolve_to(fleet, tmp_path):
    cues = {0: [host_name_resolves_to("127.0.1.1")], 1: [host_name_resolves_to(None)]}
    cues[2] = [host_name_resolves_to("127.0.1.1")]
    for index, island in enumerate(fleet(3, cues=cues, sync="exact", steps=2)):
        run = tmp_path / f"island{index}"
        assert "127.0.1.1" not in island.wait().errors + (run / "fleet.json").read_text()
        assert column(run, "islands") == [3, 3]


@pytest.mark.parametrize(("address", "message"), [("127.0.1.1", "no other machine can reach"), (None, "not known")])
def test_a_host_name_that_leads_nowhere_is_not_listened_on(address, message, monkeypatch):
    fake_resolver(address, monkeypatch.setattr)
    with pytest.raises(UserError, match=f"{message}.*--listen"):
        listen_on(HOST_NAME, 0, "--listen")


@pytest.mark.timing
@pytest.mark.slow
def test_an_island_that_tokenizes_for_long_is_waited_for(start, tmp_path):
    """The joiner waits for the first site's tokens, and then the first site for the joiner's."""
    address = free_address()
    roles = [{"listen": address, "min_islands": 2, "sync": "fedavg", "steps": 2, "failure_timeout": 1.5}]
    roles.append({"join": address})
    sites = []
    for index, role in enumerate(roles):
        data = tmp_path / f"site{index}.jsonl"
        data.write_text(f"{json.dumps({'prompt': f'Site {index}', 'completion': 'Tokenized slowly.'})}\n" * 4)
        cue = slow_tokenizing(4.5, tmp_path / f"tokenized{index}")
        sites.append(start(f"site{index}", [cue], data=data, name=f"site{index}", **role))
    for index, site in enumerate(sites):
        site.wait()
        run = tmp_path / f"site{index}"
        assert (tmp_path / f"tokenized{index}").exists()
        assert column(run, "islands") == [2, 2]
        assert not events(run, "lost") + events(run, "stuck")


@pytest.mark.slow
def test_two_runs_with_default_ports_and_folders_do_not_mix(recipe, train, tmp_path):
    options = {"steps": 3, "optimizer": "sgd"}
    runs = {}
    frozen = []
    try:
        for seed in (1, 2):
            flags = as_flags(recipe | options | {"islands": 2, "sync": "exact", "seed": seed, "json": True})
            runs[seed] = Process(["train", *flags], tmp_path / f"log{seed}")
            until(lambda: len(list(tmp_path.glob("runs/*/run.json"))) == len(runs))
            if seed == 1:  # It holds its port and folder, and stays there until the other run has its own.
                frozen = psutil.Process(runs[seed].process.pid).children(recursive=True)
                for process in frozen:
                    process.suspend()
        assert frozen and not list(tmp_path.glob("runs/*/model"))
        while frozen:
            frozen.pop().resume()
        for seed, run in runs.items():
            folder = tmp_path / json.loads(run.wait().output)["out"]
            assert column(folder, "islands") == [2, 2, 2]
            assert_same_weights(folder, train(f"alone{seed}", seed=seed, **options), 2e-5)
    finally:
        for process in frozen:
            process.kill()
        for run in runs.values():
            run.process.kill()
            run.process.join()


@pytest.mark.slow
def test_compiled_training_exports_a_stock_model(train, command, model, chats, tmp_path, monkeypatch):
    """The kernels are traced as the compiler does, but no C++ is generated, which would take a minute."""
    real_compile = torch.compile
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda kernel, **options: real_compile(kernel, backend=backend, **options))
    monkeypatch.setattr("atoll.kernels.reference.backend.MIN_SPEEDUP", 0)  # Slower compiled kernels are kept too.
    run = train(compile="always", steps=2, eval_data=chats)
    assert len(graphs) >= 5
    command("export", run, out=tmp_path / "export")

    original = AutoTokenizer.from_pretrained(model)
    for folder in (run / "model", tmp_path / "export"):
        exported, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values()), info
        assert exported.config.architectures == ["LlamaForCausalLM"]
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.chat_template == original.chat_template
        corpus = prepare(str(chats), tokenizer, ReadOptions(256))
        loss = stock_loss(exported, [corpus[row] for row in range(len(corpus))]).item() / corpus.stats.scored_tokens
        assert loss == pytest.approx(column(run, "eval_loss")[-1], rel=1e-5)
        assert loss < column(run, "eval_loss")[0]
