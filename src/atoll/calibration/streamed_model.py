"""Runs a model whose weights lie in files, with one block at a time in memory and its activations on disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from atoll.calibration.matrices import WeightMatrix, block_prefixes, end_names, find_matrices
from atoll.calibration.tiled_head import TiledHead
from atoll.core import mapped
from atoll.core.files import cache_dir
from atoll.kernels.base import Backend
from atoll.kernels.quantized.tensor import dequantized
from atoll.models import attention
from atoll.models.dummy_model import make_dummy_model, stage_dummy_model
from atoll.models.head import Head
from atoll.models.linear_attention import use_packed_states
from atoll.models.loading.weights import fill_placeholders, make_meta_model
from atoll.models.packing import MaskedSample, Packing, pack
from atoll.models.staged import BlockCall, StagedModel

BATCH_TOKENS = 512
_KEPT_CALLS = 128
_OPERANDS: dict[Any, tuple[int, int]] = {
    **dict.fromkeys((F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__), (0, 1)),
    torch.addmm: (1, 2),
}
"""Where a function's arguments have the input and the weight."""


class Matmul(NamedTuple):
    """One use of a matrix, or of one expert's."""

    matrix: WeightMatrix
    expert: int
    x: Tensor
    weight: Tensor
    """(outputs, inputs), in the type of the computation."""


OnMatmul = Callable[[Matmul, Tensor], None]
"""It is given the output, or in a backward pass the output's gradient."""


class StreamedModel:
    def __init__(self, config: Any, weights: Mapping[str, Tensor], backend: Backend, trusted: bool) -> None:
        """Raises `NotImplementedError`, with a clause that says why, if the model cannot be run block by block."""
        traits = stage_dummy_model(make_dummy_model(config, trusted), dropout=False).traits
        model = make_meta_model(config, trusted).eval().requires_grad_(False)
        if traits.packed:
            model.set_attn_implementation(attention.IMPLEMENTATION)
            use_packed_states(model)
        model.set_experts_implementation("eager")  # Then each expert's inputs go through a matmul of their own.
        self.backend = backend
        self.matrices = find_matrices(model, weights)
        self._model = model
        self._embedding_name, self._head_name = end_names(model)
        self._names = [[name for name in weights if name.startswith(prefix)] for prefix in block_prefixes(model)]
        self._outer_names = set(weights).difference(*self._names, (self._embedding_name, self._head_name))
        self.num_blocks = len(self._names)
        self._calls: dict[int, list[BlockCall]] = {}
        self._addresses: dict[int, tuple[WeightMatrix, int, Tensor]] = {}
        fill_placeholders(model, backend.device)
        model.get_input_embeddings().padding_idx = None  # It is given only a batch's own rows.
        self._staged = StagedModel(model, backend, traits)
        self.use(weights)

    @property
    def packs(self) -> bool:
        """Whether a batch may hold several sequences."""
        return self._staged.traits.packed

    def use(self, weights: Mapping[str, Tensor]) -> None:
        """Computes with these weights from now on. Gradients reach those that are fp32 leaves on the device."""
        self.weights = weights
        self._swap({name: self._on_device(weights[name], torch.float32) for name in self._outer_names})

    def head(self) -> TiledHead:
        return TiledHead(Head(self._model, self.backend), self.weights[self._head_name])

    def embeddings(self, batch: Packing) -> Tensor:
        """The embedding's row for each token."""
        matrix = self.weights[self._embedding_name].detach()
        rows = matrix.index_select(0, batch.ids.to(matrix.device))
        mapped.release(matrix)
        return self._on_device(rows, torch.float32)

    def enter(self, batch: Packing, embeddings: Tensor) -> Tensor:
        """The first block's input."""
        previous = self._swap({self._embedding_name: embeddings})
        embedded = self._staged.look_up(torch.arange(len(embeddings), device=embeddings.device)[None])
        self._swap(previous)
        return self._staged.enter(batch, embedded)[0]

    def leave(self, batch: Packing, hidden: Tensor) -> Tensor:
        """From the last block's output to the head's input, for each target."""
        return self._staged.leave(batch, hidden).float()

    @contextmanager
    def loaded(self, index: int) -> Iterator[None]:
        """Block `index` can run within this."""
        matrices = {matrix.name: matrix for matrix in self.matrices if matrix.block == index}
        values = {
            name: self._on_device(self.weights[name], self.backend.dtype if name in matrices else torch.float32)
            for name in self._names[index]
        }
        for name, matrix in matrices.items():
            for expert in range(matrix.num_experts):
                weight = matrix.of_expert(values[name], expert)
                self._addresses[weight.data_ptr()] = matrix, expert, weight
        previous = self._swap(values)
        try:
            yield
        finally:
            self._swap(previous)
            self._addresses.clear()
            for value in values.values():
                mapped.release(value)

    def block(self, index: int, batch: Packing, hidden: Tensor, on_matmul: OnMatmul | None = None) -> Tensor:
        calls = self._calls.get(id(batch)) or self._staged.enter(batch)[1]
        if len(self._calls) < _KEPT_CALLS:
            self._calls[id(batch)] = calls  # They hold the batch, so no other gets its id.
        with _MatmulObserver(self._addresses, self.backend, on_matmul):
            return self._staged.block(index, hidden, calls[index]).float()

    @torch.no_grad()
    def first_inputs(self, batches: Sequence[Packing]) -> list[Tensor]:
        return on_disk(self.enter(batch, self.embeddings(batch)) for batch in batches)

    @torch.no_grad()
    def next_inputs(
        self, index: int, batches: Sequence[Packing], inputs: Sequence[Tensor], on_matmul: OnMatmul | None = None
    ) -> list[Tensor]:
        """Block `index` on each batch. Its inputs and outputs lie on disk."""
        with self.loaded(index):
            pairs = zip(batches, inputs, strict=True)
            return on_disk(self.block(index, batch, self.read(x), on_matmul) for batch, x in pairs)

    @torch.no_grad()
    def last_outputs(self, batches: Sequence[Packing], inputs: Sequence[Tensor]) -> list[Tensor]:
        """`leave` for each batch, on disk."""
        return on_disk(self.leave(batch, self.read(x)) for batch, x in zip(batches, inputs, strict=True))

    def head_inputs(self, batches: Sequence[Packing]) -> list[Tensor]:
        inputs = self.first_inputs(batches)
        for index in range(self.num_blocks):
            inputs = self.next_inputs(index, batches, inputs)
        return self.last_outputs(batches, inputs)

    def backward(
        self,
        batches: Sequence[Packing],
        head_gradient: Callable[[int, Tensor], Tensor],
        on_gradient: OnMatmul,
        on_block: Callable[[], None] = lambda: None,
    ) -> list[Tensor]:
        """A forward and a backward pass. It returns the gradients of each batch's `embeddings`.

        `head_gradient` gives the gradient of the head's input, for a batch's index and that input. `on_block` is
        called after each block's forward pass, and after its backward pass.
        """

        def watch(matmul: Matmul, y: Tensor) -> None:
            if y.requires_grad:
                y.register_hook(partial(on_gradient, matmul._replace(x=matmul.x.detach())))

        def through(forward: Callable[[Tensor], Tensor], x: Tensor, gradient: Callable[[Tensor], Tensor]) -> Tensor:
            with torch.enable_grad():
                y = forward(x.requires_grad_().clone())  # A copy, since some models change it in place.
            y.backward(gradient(y.detach()))
            assert x.grad is not None
            return x.grad

        inputs = [self.first_inputs(batches)]
        for index in range(self.num_blocks):
            inputs.append(self.next_inputs(index, batches, inputs[-1]))
            on_block()
        gradients = [
            through(partial(self.leave, batch), self.read(x), partial(head_gradient, number))
            for number, (batch, x) in enumerate(zip(batches, inputs.pop(), strict=True))
        ]
        for index in reversed(range(self.num_blocks)):
            with self.loaded(index):
                gradients = [
                    through(partial(self.block, index, batch, on_matmul=watch), self.read(x), dy.view_as)
                    for batch, x, dy in zip(batches, inputs.pop(), gradients, strict=True)
                ]
            on_block()
        return [
            through(partial(self.enter, batch), self.embeddings(batch), dy.view_as)
            for batch, dy in zip(batches, gradients, strict=True)
        ]

    def read(self, stored: Tensor) -> Tensor:
        """A copy on the device of a tensor that lies on disk."""
        copy = torch.empty(stored.shape, dtype=stored.dtype)
        mapped.copy(copy, stored)
        return copy.to(self.backend.device)

    def _on_device(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        if stored.requires_grad:
            return stored
        value = stored.detach().to(self.backend.device)
        value = dequantized(value, dtype) if value.is_floating_point() else value
        if not mapped.is_mapped(value):
            mapped.release(stored)
        return value

    def _swap(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gives the model these tensors, and returns those that it had."""
        previous = {}
        for name, value in values.items():
            path, _, attribute = name.rpartition(".")
            module = self._model.get_submodule(path)
            held = module._parameters if attribute in module._parameters else module._buffers
            previous[name] = held[attribute]
            held[attribute] = value
        return previous


class _MatmulObserver(TorchFunctionMode):
    """Finds a matrix's uses by its address, so it need not know how the model's modules multiply."""

    def __init__(
        self, addresses: Mapping[int, tuple[WeightMatrix, int, Tensor]], backend: Backend, on_matmul: OnMatmul | None
    ) -> None:
        super().__init__()
        self._addresses = addresses
        self._backend = backend
        self._on_matmul = on_matmul

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _OPERANDS or kwargs:
            return func(*args, **kwargs or {})
        x, operand = (args[position] for position in _OPERANDS[func])
        matrix, expert, weight = self._addresses.get(operand.data_ptr(), (None, 0, operand))
        if not matrix or operand.numel() != weight.numel() or x.shape[-1] != matrix.width:
            return func(*args)
        uses_backend = func is F.linear and x.dtype == weight.dtype and not torch.is_grad_enabled()
        y = self._backend.linear(*args) if uses_backend else func(*args)
        if self._on_matmul:
            self._on_matmul(Matmul(matrix, expert, x, weight), y)
        return y


def on_disk(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Copies in a scratch file, which goes with the last of them. The system's page cache keeps it if there is room."""
    allocator = mapped.MmapAllocator(cache_dir("scratch"))
    return [allocator.put(tensor.detach().cpu().contiguous()) for tensor in tensors]


def in_batches(sequences: Sequence[Tensor], packs: bool, device: torch.device) -> list[Packing]:
    """Each token but a sequence's first is a target. With `packs`, short sequences share a batch."""
    groups: list[list[MaskedSample]] = []
    room = 0
    for ids in sequences:
        if len(ids) < 2:
            continue
        if not packs or len(ids) > room:
            groups.append([])
            room = BATCH_TOKENS
        groups[-1].append((ids.numpy(), np.ones(len(ids), bool)))
        room -= len(ids)
    return [pack(group, device) for group in groups]
