"""The header's FP8 cache in PyTorch: [pages, 2, n_kv, bytes of a run], to and from a plain one."""

import torch
from torch import Tensor

from bench.kernels.library import PAGE_TOKENS

E4M3 = torch.float8_e4m3fn
LARGEST = 448


def narrow(cache: Tensor) -> Tensor:
    scales = (cache.abs().amax(-1, keepdim=True).double() / LARGEST).log2().ceil().clamp(-22, 7)
    scales = scales.exp2().bfloat16()
    elements = (cache.float() / scales).clamp_(-LARGEST, LARGEST).to(E4M3).view(torch.uint8)
    interleaved = elements.unflatten(-1, (-1, 2, 8)).transpose(-1, -2).flatten(3)
    return torch.cat([interleaved, scales.flatten(3).view(torch.uint8)], -1)


def widen(cache: Tensor, dtype: torch.dtype) -> Tensor:
    n_element_bytes = cache.shape[-1] - 2 * PAGE_TOKENS
    interleaved = cache[..., :n_element_bytes].unflatten(-1, (PAGE_TOKENS, -1, 8, 2))
    elements = interleaved.transpose(-1, -2).flatten(4).view(E4M3)
    scales = cache[..., n_element_bytes:].contiguous().view(torch.bfloat16)
    return elements.float().mul_(scales[..., None]).to(dtype)
