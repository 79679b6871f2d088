from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from thread_links import thread_links

from atoll.checkpoint.base import DamagedCheckpoint
from atoll.checkpoint.parity import Parity


def protect(count, size):
    shards = torch.randn(count, size, generator=torch.Generator().manual_seed(size))
    shards[0, 0] = float("nan")
    parities = [Parity(link, shard) for link, shard in zip(thread_links(count), shards, strict=True)]
    assert all(parity.is_whole() for parity in parities)
    return shards, parities


def rebuild(parities, lost):
    """The survivors have other ranks than before."""
    survivors = [parity for parity in reversed(parities) if parity.index != lost]
    ranks = [survivors.index(parity) if parity in survivors else None for parity in parities]
    with ThreadPoolExecutor(len(survivors)) as pool:
        return list(pool.map(lambda parity, link: parity.rebuild(link, ranks), survivors, thread_links(len(survivors))))


@given(st.integers(2, 5), st.integers(1, 50), st.data())
def test_any_one_shard_is_rebuilt_to_equal_bytes(count, size, data):
    shards, parities = protect(count, size)
    lost = data.draw(st.integers(0, count - 1))
    assert all(
        torch.equal(found.view(torch.int32), shards[lost].view(torch.int32)) for found in rebuild(parities, lost)
    )
    assert len(parities[0]._parity) == -(-4 * size // (count - 1))


def test_blocks_of_another_generation_are_noticed():
    (_, parities), (_, others) = protect(3, 10), protect(3, 9)
    parities[1]._parity[:8] = others[1]._parity[:8]
    with pytest.raises(DamagedCheckpoint):
        rebuild(parities, 0)
