"""`rl` takes the optimizers of `train`, and their settings."""

import pytest
from processes import column
from safetensors.torch import load_file


@pytest.mark.parametrize(("optimizer", "kind"), [("adamw8bit", "moments"), ("muon", "momentum")])
def test_the_optimizer_and_its_settings_reach_the_trainer(optimizer, kind, rl):
    run = rl(steps=2, kl=0.5, optimizer=optimizer, lr=0.01, adam_beta2=0.99, schedule="linear", min_lr=0.004)
    assert column(run, "lr") == pytest.approx([0.007, 0.004])
    assert '"adam_beta2": 0.99' in (run / "run.json").read_text()
    state = load_file(run / "checkpoints" / "step-00000002" / "optimizer.safetensors")
    assert state[f"{kind}/model.layers.0.mlp.up_proj.weight"].any()
