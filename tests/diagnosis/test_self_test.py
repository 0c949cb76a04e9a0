from dataclasses import replace

import numpy as np
import pytest

from engine.diagnosis.correctness import check_hand_off, check_kernels
from engine.diagnosis.self_test import self_test_checks
from engine.diagnosis.speeds import card_finding
from engine.diagnosis.trial import STEP_TOKENS
from engine.kernels.cpu import CpuOps
from engine.measurement.speeds import measure_gpu
from engine.placement.request import Request
from tests.placement.described import card, machine


def quietly(stage):
    pass


def gpu_ops(**options):
    from tests.gpu.backend import make_gpu_ops

    return make_gpu_ops(CpuOps(1, step_tokens=STEP_TOKENS), STEP_TOKENS, **options)


class OneWrongBit(CpuOps):
    """It misreads one bit in each block of Q5_K."""

    def matrix_from(self, data, format, *more):
        if format.name == "Q5_K":
            data = data.copy()
            data[20 :: format.block_bytes] ^= 1
        return super().matrix_from(data, format, *more)


class SilentAttention(CpuOps):
    def attention(self, qkv, heads, kv, batch, out):
        self.upload(np.full_like(out, np.nan), out)


class UnscaledLatents(CpuOps):
    def latent_attention(self, queries, latents, heads, *rest):
        super().latent_attention(queries, latents, replace(heads, scale=0.05), *rest)


@pytest.mark.parametrize(
    ("faulty", "name"),
    [(OneWrongBit, "Q5_K"), (SilentAttention, "attention"), (UnscaledLatents, "latent attention")],
)
def test_a_wrong_kernel_is_named(tmp_path, faulty, name):
    names = ["Q4_0", "Q5_K", "attention", "latent attention"]
    finding = check_kernels(faulty(1, step_tokens=STEP_TOKENS), tmp_path, quietly, names)
    assert finding.status == "problem"
    assert finding.problem.startswith(f"Wrong results for {name} (")
    assert "," not in finding.problem


def test_each_usable_card_is_tested_under_its_own_uuid():
    cards = card(11, "RTX 2080 Ti", (7, 5)), card(), card(8, "RTX 4060")

    def tested(request):
        checks = self_test_checks(machine(*cards), request)
        return {
            (check.subject.split()[0], check.jobs[0].environment["CUDA_VISIBLE_DEVICES"])
            for check in checks
            if check.subject.startswith("cuda")
        }

    assert tested(Request()) == {("cuda:1", cards[1].uuid), ("cuda:2", cards[2].uuid)}
    assert tested(Request("cuda:2")) == {("cuda:2", cards[2].uuid)}
    assert tested(Request("cpu")) == set()


@pytest.mark.triton
def test_the_gpus_kernels_pass(tmp_path):
    finding = check_kernels(gpu_ops(), tmp_path, quietly, ["Q8_0", "attention"])
    assert finding.status == "ok", finding.problem


@pytest.mark.triton
@pytest.mark.parametrize("wait", ["spin", "host"])
def test_the_hand_off_passes(tmp_path, wait):
    finding = check_hand_off(gpu_ops(wait=wait), tmp_path, quietly, replays=1)
    assert finding.status == "ok", finding.problem


@pytest.mark.triton
def test_the_gpus_speeds_are_all_reported(tmp_path):
    data = card_finding(measure_gpu(gpu_ops(), tmp_path, 1 << 14)).data
    assert set(data["bytes_per_second"]) == {"vram", "to_gpu", "from_gpu"}
    assert set(data["hand_off_seconds"]) == {"spin", "host"}
