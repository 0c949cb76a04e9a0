"""Print how many kernel variants a model needs in its warm-up, how many after it, and a
digest of the keys under which Triton would keep them on disk.

Triton's own launcher tells variants apart, but nothing is compiled or run.
"""

import hashlib
import sys
from unittest.mock import patch

from engine.checkpoint import open_checkpoint
from engine.kernels.gpu import waits
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.gpu.offline import aim_at
from tests.gpu.wddm import WddmDouble


class SpecialisingDriver(WddmDouble):
    def launch(self, launches):
        for each in launches:
            each.compile()

    def capture(self, launches):
        return lambda: None


def main(model):
    aim_at(86)
    decoder = build_decoder(open_checkpoint(model))
    plan = Plan(512, ThreadPlan(1), GpuPlan(0, 0, (3,) * len(decoder.blocks)), step_tokens=100)
    with (
        patch("triton.compiler.compile") as compiler,
        patch("engine.kernels.gpu.cuda_driver.CudaDriver", lambda _: SpecialisingDriver()),
        patch.object(waits, "_serve", lambda *_: True),
        patch.dict("os.environ", {waits.WAIT_VARIABLE: "host"}),
    ):
        runner = ModelRunner(decoder, plan)
        warm = compiler.call_count
        for tokens in (*range(1, 20), 32, 64, 97):
            for outputs in {0, 1, min(tokens, 3), min(tokens, 16)}:
                span = Span([1] * tokens, 16 * outputs, range(8), outputs)
                runner.step([span])
                runner.step([Span([1], 0, [7], 1), span])
    keys = sorted(
        f"{call.args[0].hash()} {call.kwargs['options']}" for call in compiler.call_args_list
    )
    print(warm, compiler.call_count - warm, hashlib.sha256(str(keys).encode()).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1])
