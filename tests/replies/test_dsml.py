"""DeepSeek's markup for calls, and Windlass's own templates for the models that have none."""

import pytest

from engine.checkpoint import open_checkpoint
from engine.text import load_chat_template, load_tokenizer
from engine.text.chat_template import own_template
from tests.replies.families import TOOLS, USER, asks, call, calls_of, family, result
from tests.tiny_models import tiny_model

PEER_TEMPLATES = {
    "deepseek_v32": "deepseek-ai-DeepSeek-V3.2",
    "deepseek_v4": "deepseek-ai-DeepSeek-V4",
}
HISTORY = [
    {"role": "system", "content": "Rules"},
    USER,
    {"role": "assistant", "content": "Yes", "reasoning_content": "Old."},
    USER,
    asks(call("a", code="x\n", count=3), call("b", "check", code="é"), content="So.")
    | {"reasoning_content": "New."},
    result("a", "one"),
    result("b", "two"),
]


@pytest.mark.parametrize("name", PEER_TEMPLATES)
@pytest.mark.parametrize("effort", ["none", "medium"])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_own_templates_write_what_llama_cpps_do(name, effort, tools):
    own, peer = family(own_template(name)), family(PEER_TEMPLATES[name])
    for messages in HISTORY, HISTORY[:4], HISTORY[1:2]:
        options = {"tools": tools, "reasoning_effort": effort}
        # With reasoning off, DeepSeek's own program closes the tag without opening it.
        expected = peer.text(messages, **options)
        if effort == "none":
            expected = expected.replace("<think></think>", "</think>")
        assert own.text(messages, **options) == expected


@pytest.mark.parametrize("name", PEER_TEMPLATES)
@pytest.mark.parametrize("container", ["gguf", "safetensors"])
def test_a_checkpoint_without_a_template_gets_one(tmp_path, name, container):
    model = tiny_model(name)
    model.template = None
    checkpoint = open_checkpoint(str(getattr(model, f"write_{container}")(tmp_path / "model")))
    template = load_chat_template(checkpoint, load_tokenizer(checkpoint))
    assert template.render([USER]) == "<|begin|><｜User｜>Go<｜Assistant｜></think>"


def test_the_flag_decides_a_type_only_where_the_schema_does_not():
    written = {"free": "true", "loose": "false", "code": "false", "count": "true"}
    arguments = "".join(
        f'<｜DSML｜parameter name="{key}" string="{flag}">12</｜DSML｜parameter>\n'
        for key, flag in written.items()
    )
    output = f'<｜DSML｜function_calls>\n<｜DSML｜invoke name="run">\n{arguments}</｜DSML｜invoke>'
    reply = family(own_template("deepseek_v32")).reply(output, tools=TOOLS)
    assert calls_of(reply) == [("run", {"free": "12", "loose": 12, "code": "12", "count": 12})]
