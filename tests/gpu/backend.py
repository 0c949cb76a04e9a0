"""GpuOps for tests: on CUDA where there is a GPU, else on the WDDM double in the interpreter.

Import this before anything imports Triton.
"""

import os
from dataclasses import replace

import torch

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.gpu.interpreter import repair

    repair()


def short_context_tuning():
    """The usual tiles, but a few hundred keys already take the paths of a long context."""
    from engine.kernels.gpu.tiles import Tuning

    return Tuning(prefill=replace(Tuning().prefill, split_keys=150), expanded_tokens=128)


def interpreter_tuning():
    """Few, large programs: the interpreter's time goes by the op, not by the element."""
    usual = short_context_tuning()
    return replace(
        usual,
        gemv_rows_per_thread=32,
        gated_rows=256,
        gated_lanes=64,
        down_lanes=64,
        down_rows=256,
        brief_gemm=replace(usual.brief_gemm, rows=128),
        dense_gemm=replace(usual.dense_gemm, tokens=64, rows=128, lanes=8),
        expert_gemms=(replace(usual.expert_gemms[0], tokens=16, rows=256, lanes=8),),
        router_gemm=replace(usual.router_gemm, tokens=64, rows=128, lanes=8),
        portable_gemm=replace(usual.portable_gemm, tokens=64, rows=128, lanes=8),
        decode=replace(usual.decode, splits=4),
        prefill=replace(usual.prefill, splits=2),
        absorb_gemm=replace(usual.absorb_gemm, rows=256),
        latent_decode=replace(usual.latent_decode, keys=64, splits=2),
        latent_values_gemm=replace(usual.latent_values_gemm, rows=128),
        merged_columns=512,
    )


def make_gpu_ops(cpu, step_tokens, **options):
    from engine.kernels.gpu.backend import GpuOps
    from tests.gpu.wddm import WddmDouble

    if HAS_CUDA:
        return GpuOps(0, cpu, step_tokens, **{"tuning": short_context_tuning(), **options})
    options = {"driver": WddmDouble(), "tuning": interpreter_tuning(), **options}
    ops = GpuOps(0, cpu, step_tokens, **options)
    ops.spin_seconds, ops.stream.hang_seconds = 60.0, 600.0
    return ops
