"""Quantization that looks at the weights alone."""

import gguf
import torch
from torch import Tensor

from atoll.kernels.quantized.block_types import BlockType
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized


def quantize(weight: Tensor, block_type: BlockType) -> QuantizedTensor:
    """Rounds each weight to its nearest level. The last dimension must be a whole number of blocks."""
    values = dequantized(weight.detach(), torch.float32).cpu().numpy()
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType[block_type.name])
    return QuantizedTensor(torch.from_numpy(blocks).to(weight.device), block_type)
