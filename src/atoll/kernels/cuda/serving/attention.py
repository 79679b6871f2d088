"""Paged attention for models that run their own code, and the check of its kernels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from atoll.core.device import device_module
from atoll.kernels.base import GetLayerCache, LayerCache
from atoll.kernels.cuda.alignment import dense
from atoll.kernels.cuda.checks import KernelChecks
from atoll.kernels.cuda.serving import attention_kernels, quantized_cache
from atoll.kernels.cuda.serving.attention_plan import AttentionPlanner, AttentionShape, is_decode_batch
from atoll.kernels.cuda.serving.metadata import DeviceMetadata, PassMetadata
from atoll.kernels.paged_batch import PagedBatch, PagedSpan, SharedPrefix
from atoll.kernels.reference.kv_pages import TorchKVWriter, page_tensors
from atoll.kernels.reference.paged_attention import TorchPagedAttention

_TRIAL_PAGE_SIZE = 16
_TRIAL_PAGES = 17
_TRIAL_WINDOW = 140
_TRIAL_SCALE = 0.2


def make_planner(shape: AttentionShape, device: torch.device) -> AttentionPlanner:
    return AttentionPlanner(shape, device_module(device).get_device_properties(device).multi_processor_count)


def attention_passes(checks: KernelChecks, shape: AttentionShape, device: torch.device) -> bool:
    """Whether the kernels agree with the reference, with the tiles of both decode and prefill."""
    # The number of key heads is only the size of the grid, so two stand for any.
    small = replace(shape, num_heads=2 * shape.group, num_key_heads=2)
    if shape.is_quantized and not quantized_cache.quantize_and_store_passes(checks, shape, device):
        return False
    return checks.passes("paged_attention", small, shape.dtype, partial(_trial, small, device))


class TritonPagedAttention:
    """A `PagedAttention`. A layer whose shape fails the check runs by the reference."""

    def __init__(
        self,
        batch: PagedBatch,
        get_layer: GetLayerCache,
        device: torch.device,
        dtype: torch.dtype,
        checks: KernelChecks,
    ) -> None:
        self._batch = batch
        self._get_layer = get_layer
        self._device = device
        self._dtype = dtype
        self._checks = checks
        self._layer_index = 0
        self._writer = TorchKVWriter(batch.slots, batch.page_size, device)
        self._uploaded: dict[tuple[AttentionShape, int | None], DeviceMetadata | None] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, softcap: float | None
    ) -> Tensor:
        layer = self._get_layer(self._layer_index, key, value)
        self._layer_index += 1
        _, num_heads, key_size = query.shape
        sizes = key_size, value.shape[2]
        shape = AttentionShape(num_heads, key.shape[1], *sizes, bool(softcap), self._dtype, layer.keys.dtype)
        if (shape, window) not in self._uploaded:
            self._uploaded[shape, window] = self._upload(shape, window)
        metadata = self._uploaded[shape, window]
        if metadata is None:
            reference = TorchPagedAttention(self._batch, lambda *_: layer, self._device, self._dtype)
            return reference(query, key, value, window, scale, softcap)
        if layer.is_quantized and not layer.key_means.numel():
            quantized_cache.quantize_and_store(self._dense(key), self._dense(value), metadata.slots, layer)
        else:
            self._writer.write(layer, key, value)
        scale = scale or key_size**-0.5
        return attention_kernels.paged_attention(self._dense(query), layer, metadata, shape, window, scale, softcap)

    def _dense(self, x: Tensor) -> Tensor:
        return dense(x.to(self._dtype, memory_format=torch.contiguous_format))

    def _upload(self, shape: AttentionShape, window: int | None) -> DeviceMetadata | None:
        if not attention_passes(self._checks, shape, self._device):
            return None
        plan = make_planner(shape, self._device).plan(self._batch, window, is_decode_batch(self._batch))
        return PassMetadata.of(self._batch, {window: plan}).upload(self._device)


def _trial(shape: AttentionShape, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Two tokens with a shared prefix, one whose window is split in two, and a chunk that crosses a page's edge."""
    spans = [
        PagedSpan(37, 1, [9, 2, 14]),
        PagedSpan(32, 1, [9, 2, 6]),
        PagedSpan(165, 1, [3, 12, 0, 7, 15, 1, 10, 4, 13, 8, 5]),
        PagedSpan(14, 3, [16, 11]),
    ]
    batch = PagedBatch(spans, _TRIAL_PAGE_SIZE, [SharedPrefix([0, 1], 2)], top_pages=0, recent_pages=0)
    generator = torch.Generator().manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(shape.dtype).float()

    cpu = torch.device("cpu")
    page = page_tensors(_TRIAL_PAGE_SIZE, shape.num_key_heads, shape.key_size, shape.value_size, shape.stored_dtype)
    layer = LayerCache(*(torch.zeros(_TRIAL_PAGES, *each.shape, dtype=each.dtype) for each in page))
    num_slots = _TRIAL_PAGES * _TRIAL_PAGE_SIZE
    earlier = (draw(num_slots, shape.num_key_heads, size) for size in (shape.key_size, shape.value_size))
    TorchKVWriter(range(num_slots), _TRIAL_PAGE_SIZE, cpu).write(layer, *earlier)
    for span in spans:
        first_unused = (span.start + span.count) % _TRIAL_PAGE_SIZE
        if layer.is_quantized:
            layer.scales[span.pages[-1], :, :, first_unused:] = torch.nan
        else:
            layer.keys[span.pages[-1], :, :, first_unused:] = torch.nan
            layer.values[span.pages[-1], :, first_unused:] = torch.nan
    query = draw(batch.num_tokens, shape.num_heads, shape.key_size)
    key = draw(batch.num_tokens, shape.num_key_heads, shape.key_size)
    value = draw(batch.num_tokens, shape.num_key_heads, shape.value_size)
    softcap = 2.0 if shape.has_softcap else None
    settings = _TRIAL_WINDOW, _TRIAL_SCALE, softcap
    expected = TorchPagedAttention(batch, lambda *_: layer, cpu)(query, key, value, *settings)

    stored = LayerCache(*(tensor.to(device) for tensor in layer))
    queries = query.to(device, shape.dtype)
    planner = make_planner(shape, device)
    for is_decode in {shape.tile_rows(each): each for each in (False, True)}.values():
        plan = planner.plan(batch, _TRIAL_WINDOW, is_decode)
        metadata = PassMetadata.of(batch, {_TRIAL_WINDOW: plan}).upload(device)
        yield attention_kernels.paged_attention(queries, stored, metadata, shape, *settings), expected
