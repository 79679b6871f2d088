"""Quantizes a model's matrices: by plain rounding, or block by block on calibration text and then tuned."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor

from atoll.calibration.budget import Budget
from atoll.calibration.divergence import Predictions
from atoll.calibration.matrices import WeightMatrix
from atoll.calibration.progress import Progress
from atoll.calibration.sensitivity import Sensitivities, measure_sensitivities
from atoll.calibration.streamed_model import Matmul, StreamedModel, on_disk
from atoll.calibration.target import QuantizationTarget, is_four_bit
from atoll.calibration.tuning import tune
from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.kernels.base import Backend
from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized
from atoll.models.packing import Packing
from atoll.quantization.encoders import ENCODERS
from atoll.quantization.gptq import quantize_calibrated
from atoll.quantization.hessian import Hessian, second_moments
from atoll.quantization.rounding import float_rows, quantize

MOMENT_TOKENS = 2048
"""Inputs are multiplied in chunks of about so many."""
_SENSITIVITY_TOKENS = 2048
_HELD_OUT_SHARE = 1 / 16
_CHECKED_ROWS = 64
_MIN_CHECKED_TOKENS = 32
# For the estimate of the time: how many forward passes of one token each step is worth.
_SENSITIVITY_WORK = 4.0
_HESSIAN_WORK = 1.5
_ROUNDING_WORK = 12_000.0
_TUNING_WORK = 4.0

Slot = tuple[WeightMatrix, int]
"""A matrix, and which of its experts."""


class Quantizer:
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        matrices: Sequence[WeightMatrix],
        target: QuantizationTarget,
        base: Mapping[str, Tensor],
        backend: Backend,
        say: Callable[[str], None],
    ) -> None:
        """`base` has the weights of `target.base`, if any. A size that cannot be met is refused here."""
        self._weights = weights
        self._matrices = matrices
        self._backend = backend
        self._say = say
        self._first_names = {id(tensor): name for name, tensor in reversed(list(weights.items()))}
        self._first_names |= {id(weights[matrix.name]): matrix.name for matrix in matrices}
        self._base = _reusable_matrices(matrices, base)
        keeps_types = target.mix == "int4" and target.max_bytes is None and is_four_bit(base)
        kept = {name: tensor.block_type for name, tensor in self._base.items()} if keeps_types else {}
        self._budget = Budget(matrices, self._distinct(weights), target, kept)
        self._allocator = mapped.MmapAllocator(cache_dir("scratch"))
        self._blocks: dict[str, Tensor] = {}
        self._finished: set[Slot] = set()
        self._unchanged: set[Slot] = set()

    def round(self) -> dict[str, Tensor]:
        """The model's tensors, each once, quantized without calibration."""
        self._budget.measure({}, self._backend.device)
        progress = Progress(self._say, sum(matrix.num_weights for matrix in self._matrices))
        for matrix in self._matrices:
            self._round_unfinished(matrix)
            progress.advance(matrix.num_weights, "Quantizing")
        return self._distinct(self._quantized_weights())

    def calibrate(self, model: StreamedModel, batches: Sequence[Packing], tunes: bool) -> dict[str, Tensor]:
        """As `round`. One pass of the unquantized model gives both the Hessians and the targets of tuning."""
        batches = [batches[-1], *batches[:-1]]  # The last may be too short to be held out.
        num_held_out = min(max(round(_HELD_OUT_SHARE * len(batches)), 1), len(batches) - 1)
        num_fitted = len(batches) - num_held_out
        tunes = tunes and num_held_out > 0
        num_tokens = sum(len(batch.ids) for batch in batches)
        probed = batches[: min(-(-_SENSITIVITY_TOKENS * len(batches) // num_tokens), num_fitted)]
        probing_work = _SENSITIVITY_WORK * sum(len(batch.ids) for batch in probed)
        block_work = (_HESSIAN_WORK * num_tokens + _ROUNDING_WORK) / model.num_blocks
        tuning_work = _TUNING_WORK * num_tokens * tunes
        progress = Progress(self._say, probing_work + block_work * model.num_blocks + tuning_work)

        advance = partial(progress.advance, probing_work / (2 * model.num_blocks), "Measuring sensitivities")
        sensitivities = measure_sensitivities(model, probed, advance)
        self._budget.measure(sensitivities.of, self._backend.device)
        ends = [matrix for matrix in self._matrices if matrix.block is None]
        for matrix in ends:
            # They are quantized last, but are too large to take whatever is left.
            self._budget.choose(matrix, self._end_hessian(model, matrix, sensitivities, sensitivities.head_inputs))

        hidden = model.first_inputs(batches)
        for index in range(model.num_blocks):
            hidden = self._calibrate_block(model, index, batches, hidden, num_fitted)
            progress.advance(block_work, f"Calibrating block {index + 1}/{model.num_blocks}")
        head_inputs = model.last_outputs(batches, hidden)
        del hidden
        for matrix in ends:
            hessian = self._end_hessian(model, matrix, sensitivities, head_inputs[:num_fitted])
            self._quantize((matrix, 0), hessian, held_out=None)
            del hessian

        weights: Mapping[str, Tensor] = self._quantized_weights()
        if tunes:
            teacher = Predictions(model.head(), head_inputs)
            model.use(weights)
            tuned = [each for each in self._matrices if each.block is not None and (each, 0) not in self._unchanged]
            advance = partial(progress.advance, tuning_work / num_fitted, "Tuning scales")
            weights, kl = tune(model, tuned, batches, teacher, num_held_out, advance)
            self._say(f"On held-out calibration text, the KL divergence from the unquantized model is {kl:.4f}.")
        return self._distinct(weights)

    def _calibrate_block(
        self, model: StreamedModel, index: int, batches: Sequence[Packing], hidden: Sequence[Tensor], num_fitted: int
    ) -> list[Tensor]:
        """Returns the block's outputs."""
        inputs = _BlockInputs(self._backend.dtype)
        outputs = model.next_inputs(index, batches[:num_fitted], hidden[:num_fitted], partial(inputs.add, False))
        outputs += model.next_inputs(index, batches[num_fitted:], hidden[num_fitted:], partial(inputs.add, True))
        for first, slots in inputs.sharers.items():
            if not inputs.fitted[first]:
                continue
            hessian = self._hessian(model, inputs.fitted[first])
            held_out = next(self._chunks(model, inputs.held_out[first]), None)
            for slot in slots:
                self._quantize(slot, hessian, held_out)
            del hessian
        for matrix in self._matrices:
            if matrix.block == index:
                self._round_unfinished(matrix)
        return outputs

    def _quantize(self, slot: Slot, hessian: Hessian, held_out: Tensor | None) -> None:
        matrix, expert = slot
        block_type = self._budget.choose(matrix, hessian)
        if self._keep_base(slot, block_type):
            return
        weight = matrix.of_expert(self._weights[matrix.name], expert)
        base = self._base_of(slot, block_type)
        result = quantize_calibrated(weight, block_type, hessian, base)
        if held_out is None or len(held_out) < _MIN_CHECKED_TOKENS or self._beats_rounding(weight, result, held_out):
            self._store(slot, result)

    def _beats_rounding(self, weight: Tensor, result: QuantizedTensor, x: Tensor) -> bool:
        """On inputs that the Hessian has not seen, in a sample of the rows."""
        sample = slice(None, None, max(len(weight) // _CHECKED_ROWS, 1))
        rows = dequantized(weight[sample].to(x.device), torch.float32).contiguous()
        mapped.release(weight)
        calibrated, plain = (
            self._backend.linear(x, dequantized(each.to(x.device)) - rows).float().norm()
            for each in (result[sample], quantize(rows, result.block_type))
        )
        return bool(calibrated <= plain)

    def _round_unfinished(self, matrix: WeightMatrix) -> None:
        """Also for experts that no token chose, and for matrices that calibration did not improve."""
        block_type = self._budget.choose(matrix)
        for expert in range(matrix.num_experts):
            slot = matrix, expert
            if slot not in self._finished and not self._keep_base(slot, block_type):
                weight = matrix.of_expert(self._weights[matrix.name], expert)
                self._store(slot, quantize(weight, block_type, device=self._backend.device))

    def _base_of(self, slot: Slot, block_type: BlockType) -> QuantizedTensor | None:
        matrix, expert = slot
        base = self._base.get(matrix.name)
        if base is None or base.block_type != block_type:
            return None
        return QuantizedTensor(base.blocks[expert] if base.ndim > 2 else base.blocks, block_type)

    def _keep_base(self, slot: Slot, block_type: BlockType) -> bool:
        """Takes the base model's own blocks if the fine-tune has left this matrix as it was."""
        matrix, expert = slot
        base = self._base_of(slot, block_type)
        if base is None:
            return False
        weight = matrix.of_expert(self._weights[matrix.name], expert)
        chunks = (float_rows(each, mapped.CHUNK_BYTES // 4, weight.device) for each in (weight, base))
        if not all(torch.equal(ours, theirs) for (_, ours), (_, theirs) in zip(*chunks, strict=True)):
            return False
        self._store(slot, base)
        self._unchanged.add(slot)
        return True

    def _store(self, slot: Slot, result: QuantizedTensor) -> None:
        matrix, expert = slot
        if matrix.name not in self._blocks:
            self._blocks[matrix.name] = self._allocator.zeros((matrix.num_experts, *result.blocks.shape), torch.uint8)
        mapped.copy(self._blocks[matrix.name][expert], result.blocks)
        self._finished.add(slot)

    def _end_hessian(
        self, model: StreamedModel, matrix: WeightMatrix, sensitivities: Sensitivities, head_inputs: Sequence[Tensor]
    ) -> Hessian:
        """A matrix that is both the embedding and the head has the sum of their Hessians."""
        parts = [head_inputs] * matrix.is_head + [sensitivities.embedding_gradients] * matrix.is_embedding
        counts = [sum(map(len, inputs)) for inputs in parts]
        moments = torch.zeros(matrix.width, matrix.width, device=self._backend.device)
        for inputs, count in zip(parts, counts, strict=True):
            moments += self._moments(model, inputs).div_(count)
        return Hessian.of(moments, round(geometric_mean(counts)), self._backend.dtype)

    def _hessian(self, model: StreamedModel, inputs: Sequence[Tensor]) -> Hessian:
        return Hessian.of(self._moments(model, inputs), sum(map(len, inputs)), self._backend.dtype)

    def _moments(self, model: StreamedModel, inputs: Sequence[Tensor]) -> Tensor:
        moments = second_moments(self._chunks(model, inputs), inputs[0].shape[1], self._backend)
        if not moments.diagonal().isfinite().all():
            raise UserError("The model gives NaN or infinity on the calibration text: its weights are damaged.")
        return moments

    def _chunks(self, model: StreamedModel, inputs: Sequence[Tensor]) -> Iterator[Tensor]:
        parts = []
        for number, stored in enumerate(inputs, start=1):
            parts.append(model.read(stored).to(self._backend.dtype))
            if number == len(inputs) or sum(map(len, parts)) + len(stored) > MOMENT_TOKENS:
                chunk = torch.cat(parts)
                parts = []
                yield chunk

    def _quantized_weights(self) -> dict[str, Tensor]:
        quantized = {
            matrix.name: matrix.as_stored(self._blocks[matrix.name], self._budget.choose(matrix))
            for matrix in self._matrices
        }
        return {name: quantized.get(self._first_names[id(tensor)], tensor) for name, tensor in self._weights.items()}

    def _distinct(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Without the second names of tied tensors, and with those that are not in files moved to one."""
        distinct = {}
        for name in filter(set(self._first_names.values()).__contains__, weights):
            tensor = weights[name].detach()
            if mapped.is_mapped(tensor):
                distinct[name] = tensor
            elif isinstance(tensor, QuantizedTensor):
                distinct[name] = tensor.with_blocks(on_disk([tensor.blocks])[0])
            else:
                distinct[name] = tensor.cpu()
        return distinct


class _BlockInputs:
    """The inputs of a block's matrices, on disk. Matrices with the same input, such as q, k and v, share one copy."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.sharers: defaultdict[Slot, list[Slot]] = defaultdict(list)
        """All three are keyed by the first matrix to take an input."""
        self.fitted: defaultdict[Slot, list[Tensor]] = defaultdict(list)
        self.held_out: defaultdict[Slot, list[Tensor]] = defaultdict(list)
        self._dtype = dtype
        self._allocator = mapped.MmapAllocator(cache_dir("scratch"))
        self._first: dict[Slot, Slot] = {}
        self._last: tuple[Tensor, Slot] | None = None

    def add(self, is_held_out: bool, matmul: Matmul, _y: Tensor) -> None:
        slot = matmul.matrix, matmul.expert
        if slot not in self._first:
            self._first[slot] = self._last[1] if self._last and self._last[0] is matmul.x else slot
            self.sharers[self._first[slot]].append(slot)
        self._last = matmul.x, self._first[slot]
        if self._first[slot] == slot and matmul.x.numel():
            x = matmul.x.flatten(0, -2).to("cpu", self._dtype).contiguous()
            (self.held_out if is_held_out else self.fitted)[slot].append(self._allocator.put(x))


def _reusable_matrices(matrices: Sequence[WeightMatrix], base: Mapping[str, Tensor]) -> dict[str, QuantizedTensor]:
    """The base model's matrices that have the same shape and a type that can be encoded, upright."""
    reusable = {}
    for matrix in matrices:
        stored = base.get(matrix.name)
        if isinstance(stored, QuantizedTensor) and stored.block_type.is_transposed == matrix.is_transposed:
            upright = matrix.upright(stored)
            assert isinstance(upright, QuantizedTensor)
            if upright.block_type in ENCODERS and upright.shape == matrix.shape:
                reusable[matrix.name] = upright
    return reusable
