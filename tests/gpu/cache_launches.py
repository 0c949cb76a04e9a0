"""The expert cache's own launches, from tracing two layers with DeepSeek's routing."""

import tempfile
from pathlib import Path

import numpy as np

from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.kernels.gpu.backend import GpuOps
from engine.kernels.ops import Deferral, ExpertShare, ExpertWeights, Gating, Routing
from tests.gpu.wddm import WddmDouble

EXPERTS, TOP_K, HIDDEN, INNER = 256, 8, 512, 256


def cache_launches():
    ops = GpuOps(0, CpuOps(1), 64, driver=WddmDouble(), wait="spin")
    gating = Gating(True, True, ops.allocate((EXPERTS,), "float32"), 8, 4, 2)
    folder, rng = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), np.random.default_rng(0)

    def tensor(format, *shape):
        return reference.random_tensor(Path(folder.name), FORMATS[format], shape, rng)[0]

    up, down = (
        (tensor("Q4_0", INNER, HIDDEN),) * EXPERTS,
        (tensor("Q4_0", HIDDEN, INNER),) * EXPERTS,
    )
    share = ExpertShare(range(0), range(EXPERTS), 1, 1)
    banks = [ops.expert_bank(ExpertWeights(up, up, down), TOP_K, share) for _ in range(2)]
    routes = [ops.router(tensor("F32", EXPERTS, HIDDEN), gating, bank) for bank in banks]

    def step(tokens):
        x, out = ops.operand("x", tokens, HIDDEN), ops.buffer("out", tokens, HIDDEN)
        routing = Routing(ops.buffer("e", tokens, TOP_K, "int32"), ops.buffer("w", tokens, TOP_K))
        for number, (route, bank) in enumerate(zip(routes, banks, strict=True)):
            route(x, routing)
            ops.mix_experts(x, bank, routing, 1.0, out, deferral=Deferral(1 - number, number > 0))

    launches = ops.trace(lambda: step(1)).launches + ops.trace(lambda: step(64)).launches
    return {each.kernel: each for each in launches if ".cache." in each.kernel.__module__}.values()
