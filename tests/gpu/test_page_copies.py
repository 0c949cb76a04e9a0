from unittest.mock import patch

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.gpu.backend import make_gpu_ops
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.triton


def test_a_page_comes_back_whole_to_the_gpu_and_to_the_blocks_on_the_cpu(tmp_path):
    path = tiny_model("granite").write_gguf(tmp_path / "tiny.gguf")
    plan = Plan(192, ThreadPlan(1), GpuPlan(0, 1, (0, 0)), step_tokens=16)
    with (
        patch("engine.kernels.gpu.GpuOps", lambda _, *sizes, **kw: make_gpu_ops(*sizes[:2], **kw)),
        patch.object(ModelRunner, "_warm_up"),
    ):
        runner = ModelRunner(build_decoder(open_checkpoint(str(path))), plan)
    runner.step([Span([5, 6, 7], 0, [1], 0)])
    runner.write_page(2, runner.read_page(1))
    original, copy = (runner.step([Span([8], 3, [page], 1)]).copy() for page in (1, 2))
    np.testing.assert_array_equal(original, copy)
