"""The flags of other engines, from the command line to the plan."""

import pytest

from engine import chat
from engine.errors import EngineError
from engine.flags import Flag, add_flags, switch
from engine.settings import Settings, read_loading_flags
from tests.setups import arguments

_SERVER_FLAGS = (
    *(Flag(name, str, "", None) for name in ("served-model-name", "model-dir", "model-name")),
    Flag("inline-model-loading", switch, "", None),
)


def read(*words):
    parser, notes = chat.make_parser(), []
    add_flags(parser, "server", _SERVER_FLAGS)
    return *read_loading_flags(parser.parse_args(words), notes.append), notes


def respelled(words, old, new):
    return ["--" + word[2:].replace(old, new) if word.startswith("--") else word for word in words]


EXPECTED = {
    1: (
        "F/DeepSeek-R1-UD-IQ1_S",
        Settings(config_path="F/DeepSeek-R1", threads=28),
        "--backend-type, --optimize-config-path",
    ),
    2: (
        "F/Kimi-K2-Thinking-CPU-weight",
        Settings(
            vram_share=0.92,
            step_tokens=4096,
            expert_path="F/Kimi-K2-Thinking-CPU-weight/model-00001.safetensors",
            threads=64,
            thread_pools=4,
            gpu_experts=12,
            deferred_experts=2,
        ),
        "--enable-mixed-chunk, --kt-method, --trust-remote-code",
    ),
    3: (
        "F/kimik2think/",
        Settings(
            expert_path="F/kimik2thinkcpu/",
            threads=20,
            thread_pools=2,
            gpu_experts=4,
            vram_share=0.98,
            step_tokens=4096,
            max_running=1,
            kv_tokens=32768,
            tensor_parallel_size=4,
        ),
        "--attention-backend, --disable-shared-experts-fusion, --enable-mixed-chunk, "
        "--enable-p2p-check, --kt-method, --trust-remote-code",
    ),
    5: (
        "F/FOLDER/DeepSeek-R1-0528-UD-IQ2_XXS-00001-of-00005.gguf",
        Settings(
            config_path="F/FOLDER",
            tokenizer="F/FOLDER",
            context=8192,
            vram_share=0.98,
            tensor_parallel_size=4,
        ),
        "--dtype, --enable-prefix-caching, --trust-remote-code",
    ),
}


@pytest.mark.parametrize("number", EXPECTED)
def test_a_line_means_the_same_with_either_spelling(number):
    model, settings, unneeded = EXPECTED[number]
    words = arguments(number, "F")
    for each in (words, respelled(words, "-", "_"), respelled(words, "_", "-")):
        assert read(*each) == (model, settings, [f"Not needed here, and ignored: {unneeded}."])


def test_setup_4_is_read():
    _, settings, _ = read(*arguments(4, "F"))
    sizes = {"context": 98304, "kv_tokens": 98304}
    assert settings == Settings(**sizes, cache_mode="6,4", split="tensor", vision=True)


def test_a_flag_without_a_value_leaves_the_model_alone():
    assert read("--trust-remote-code", "m.gguf")[0] == "m.gguf"


@pytest.mark.parametrize(
    "words", [["--kt-unheard-of", "1"], ["--cpu"], ["--quantize", "q3_k"], ["--vision", "maybe"]]
)
def test_an_unknown_flag_or_value_is_an_error(words, capsys):
    with pytest.raises(SystemExit):
        read(*words)
    assert words[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        ["a", "--model", "b"],
        ["--model_path", "a", "--gguf_path", "b", "--hf-config-path", "c"],
        ["--split", "layer", "--tensor-parallel"],
        ["--cache-mode", "8,8", "-ctk", "q4_0"],
    ],
)
def test_flags_that_disagree(words):
    with pytest.raises(EngineError, match="given twice"):
        read(*words)
