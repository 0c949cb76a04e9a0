import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.server_client import Reply
from benchmarks.server_soak import Reference
from engine import Engine, Settings
from tests.end_to_end.programs import environment
from tests.tiny_models import tiny_model


def test_a_short_soak():
    """Too short for memory to settle, so that is left to the long one."""
    command = [sys.executable, "-m", "benchmarks.server_soak", "--seconds=3", "--kills=1"]
    done = subprocess.run(
        [*command, "--allowed-growth-mib=inf"],
        cwd=Path(__file__).parents[2],
        env=environment(),
        capture_output=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr.decode()


def test_the_soak_would_notice_one_wrong_page(tmp_path):
    path = tiny_model(talkative=True).write_gguf(tmp_path / "m.gguf")
    prompt = [40 + index * 7 % 160 for index in range(640)]
    with Engine(path, Settings("cpu", 1)) as engine:
        stream = engine.generate(prompt, max_tokens=20, temperature=0, logprobs=0)
        text, scores = stream.read(), [each.logprob for each in stream.logprobs]
        texts = [engine.detokenize([token]) for token in stream.tokens]
    reply, reference = Reply(200, text, texts, scores, {"completion_tokens": 20}), Reference(path)
    assert reference.check(prompt, 20, reply) == stream.tokens
    with pytest.raises(AssertionError, match="A wrong answer"):
        reference.check(prompt[:128] + prompt[:64] + prompt[192:], 20, reply)
