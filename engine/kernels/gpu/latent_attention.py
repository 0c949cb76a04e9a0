"""Attention over one cached row a token. KV is float16 [pages, PAGE_TOKENS, latent + rotated]."""

import torch

from engine.kernels.gpu.launch import Launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand
from engine.kernels.gpu.tiles import Tuning
from engine.kernels.ops import Batch, LatentHeads


def attend(
    tuning: Tuning,
    workspace: Workspace,
    queries: torch.Tensor,
    latents: torch.Tensor,
    heads: LatentHeads,
    kv: torch.Tensor,
    batch: Batch,
    out: Operand,
) -> list[Launch]:
    raise NotImplementedError
