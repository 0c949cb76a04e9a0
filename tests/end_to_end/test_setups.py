"""Other engines' command lines, on tiny models in their users' files."""

import json
from dataclasses import replace

import numpy as np
import pytest

from engine import Engine, Settings, chat
from engine.settings import read_loading_flags
from tests.end_to_end.programs import run
from tests.formats import layouts
from tests.setups import setup_model, write_setup

PLAIN = Settings(devices="cpu", threads=1, context=256)
PROMPT = [*range(97, 122)] * 4


def logprobs(model, settings):
    with Engine(model, settings) as engine:
        stream = engine.generate(PROMPT, max_tokens=1, prompt_logprobs=0)
        stream.read()
        values = [each.logprob for each in stream.prompt_logprobs]
        return np.array(values), engine.chat_tokens("the user"), engine.placement


def test_the_chat_line_of_ktransformers(tmp_path):
    words = write_setup(1, tmp_path)
    asked = "--prompt", "Hello", "--max-tokens", 12, "--temp", 0, "--devices", "cpu"
    result = run("chat", *words, *asked)
    assert result.status == 0
    assert "ignored: --backend-type, --optimize-config-path" in result.err
    assert "28 threads" in result.err
    with Engine(setup_model(1).write_gguf(tmp_path / "whole.gguf", "Q8_0"), PLAIN) as engine:
        assert (
            result.out.strip() == engine.chat("Hello", max_tokens=12, temperature=0).read().strip()
        )


@pytest.mark.parametrize(("number", "ranks"), [(2, 1), (3, 4), (5, 4)])
def test_a_servers_line_loads_the_model_that_it_names(tmp_path, number, ranks):
    parser = chat.make_parser()
    parser.add_argument("--served-model-name")
    words = [*write_setup(number, tmp_path), "--devices", ",".join(["cpu"] * ranks)]
    name, settings = read_loading_flags(parser.parse_args(words), print)
    found, tokens, placement = logprobs(name, settings)

    model = setup_model(number)
    if number == 5:
        plain = model.write_gguf(tmp_path / "whole.gguf", "Q8_0")
    else:
        _, model.weights = layouts.amx_experts(model.weights, 4, {2: 4, 3: 2}[number])
        plain = model.write_safetensors(tmp_path / "whole")
    expected, plain_tokens, _ = logprobs(
        plain, replace(PLAIN, deferred_experts=settings.deferred_experts)
    )
    assert tokens == plain_tokens
    assert np.median(abs(found - expected)) < 0.25 < np.std(expected) / 20
    plan = placement.plan
    assert (placement.team.ranks, plan.step_tokens) == (ranks, 512 if number == 5 else 4096)
    assert (plan.context, plan.step_sequences == 1) == (8192 if number == 5 else 32768, number == 3)
    layer = placement.layout.decoder.blocks[1].feed_forward
    assert layer.deferral.choices == (2 if number == 2 else 0)
    assert layer.experts.up[0].format.name == ("Q8_0" if number == 5 else "Q4_128")
    assert number != 2 or plan.threads.pools == 4


def test_the_doctor_names_what_a_converted_folder_lacks(tmp_path):
    words = write_setup(2, tmp_path)
    at = words.index("--served-model-name")
    del words[at : at + 2]
    (tmp_path / "Kimi-K2-Thinking-CPU-weight" / "tiktoken.model").unlink()
    report = json.loads(run("doctor", "--json", *words, "--devices", "cpu").out)
    found = {each["subject"]: each for each in report["findings"]}
    assert "tiktoken.model" in found["Tokenizer"]["problem"]
    assert found["Architecture"]["data"] == {"name": "kimi_k2", "blocks": 4, "experts": 6}
    assert found["Placement"]["data"]["ram"]["converted"] > 0
