"""ZeRO++ compresses weights in the compute dtype, which need not be fp32."""

import pytest
import torch
from processes import column

from atoll.codecs.dense import DENSE, Int4, LogByte


@pytest.mark.parametrize("kind", [*DENSE.values(), Int4, LogByte])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_dense_codec_encodes_half_precision_as_it_does_the_same_values_in_fp32(kind, dtype):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert torch.equal(kind(1000).encode(values), kind(1000).encode(values.float()))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"zeropp": "weights"}, {"zeropp": "all", "zero": 1, "lora": 2}])
def test_zeropp_trains_in_bfloat16(options, start, train, tmp_path):
    start(layout="fsdp=2", dtype="bfloat16", steps=4, **options).wait()
    plain = train("plain", dtype="bfloat16", steps=4, lora=options.get("lora"))
    assert column(tmp_path / "run") == pytest.approx(column(plain), rel=0.01)
