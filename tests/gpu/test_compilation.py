"""These run in child processes, since this one may have put Triton in its interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import engine.kernels.gpu
from engine.formats import FORMATS
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.triton


def output_of(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-500:] + result.stderr
    return result.stdout


def test_every_kernel_compiles_for_every_geforce():
    one = os.environ.get("WINDLASS_TEST_TARGET")
    targets = [one] if one else ["sm_86", "sm_89", "sm_120"]
    rows = [line.split() for line in output_of("tests.gpu.compile_kernels", *targets).splitlines()]

    sources = Path(engine.kernels.gpu.__file__).parent.rglob("*.py")
    text = "".join(path.read_text(encoding="utf-8") for path in sources)
    kernels = set(re.findall(r"def (\w+_kernel)\(", text))
    kernels.remove("ping_kernel")  # It only calls `post`, which other kernels compile.
    for target in targets:
        assert {row[1] for row in rows if row[0] == target} == kernels
    formats = {word for row in rows for word in row[2:]}
    assert one or formats >= set(FORMATS)  # The targets share the formats out.


@pytest.mark.parametrize(("family", "starts"), [("qwen3_moe", 1), ("deepseek_v3", 2)])
def test_nothing_compiles_after_the_warm_up_or_at_a_second_start(family, starts, tmp_path):
    tiny_model(family).write_gguf(tmp_path / "tiny.gguf")

    outputs = {
        output_of("tests.gpu.count_variants", str(tmp_path / "tiny.gguf")) for _ in range(starts)
    }

    ((during, after, _),) = map(str.split, outputs)
    assert int(during) > 10
    assert int(after) == 0
