"""Paged caches for checks of the attention kernels."""

import torch
from torch import Tensor

from lockstep.kernels.ops.attention import PAGE


def scatter_pages(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Cut `[..., sequences, kv_heads, tokens, width]` into shuffled pages, and give the tables that find them."""
    pages = cache.unflatten(-2, (-1, PAGE)).transpose(-5, -4).flatten(-4, -3)
    order = torch.randperm(pages.shape[-3], generator=torch.Generator().manual_seed(0), device="cpu").to(cache.device)
    return pages.index_select(-3, order), order.argsort().int().view(cache.shape[-4], -1)
