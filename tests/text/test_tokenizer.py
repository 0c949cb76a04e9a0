import json
import unicodedata
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.text import Detokenizer, load_tokenizer
from tests.peer_files import peer_models_folder
from tests.tiny_models import CONTROLS, END_ID, START_ID, TOKENS, tiny_model

SAMPLES = ["Hello world", "  two  spaces\n\n\ttab ", "🦊龘ñ isn't 12345", "the user, then", ""]


@cache
def peer_tokenizer(name):
    return load_tokenizer(open_checkpoint(str(peer_models_folder() / f"ggml-vocab-{name}.gguf")))


def load(path):
    return load_tokenizer(open_checkpoint(str(path)))


def edit_json(path, **changes):
    old = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(old | changes), encoding="utf-8")


@pytest.fixture(scope="module", params=["gguf", "safetensors"])
def tokenizer(request, tmp_path_factory):
    write = getattr(tiny_model(), f"write_{request.param}")
    return load(write(tmp_path_factory.mktemp("model") / "tiny"))


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
        "gpt-2",
        "deepseek-llm",
        "deepseek-coder",
        "gemma-4",
    ],
)
def test_peer_vectors(name):
    stem = peer_models_folder() / f"ggml-vocab-{name}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = stem.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    tokenizer = peer_tokenizer(name)
    for text, line in zip(texts if texts[-1] else texts[:-1], lines, strict=True):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # the model's own tokenizer composes accents, and the peer's does not
        ids = [int(id) for id in line.split()]
        assert tokenizer.encode(text, start=False) == ids, text
        assert tokenizer.decode(ids) == text
        stream = Detokenizer(tokenizer)
        assert "".join(map(stream.push, ids)) + stream.finish() == text


@pytest.mark.parametrize(
    ("name", "start", "ends"),
    [
        ("llama-spm", 1, {2}),
        ("llama-bpe", 128000, {128001, 128009}),
        ("qwen2", None, {151643, 151645}),
        ("gemma-4", 2, {1, 50, 106}),
    ],
)
def test_start_and_end_tokens_of_real_vocabularies(name, start, ends):
    tokenizer = peer_tokenizer(name)
    assert (tokenizer.start_id, tokenizer.end_ids) == (start, ends)


def test_gpt_oss_goes_on_after_the_end_of_a_message(tmp_path):
    model, controls = tiny_model(), ["<|channel|>", "<|end|>", "<|call|>", "<|return|>"]
    metadata = {
        "tokenizer.ggml.pre": "gpt-4o",
        "tokenizer.ggml.tokens": TOKENS + controls,
        "tokenizer.ggml.token_type": [1] * START_ID + [3] * 7,
        "tokenizer.ggml.eot_token_id": len(TOKENS) + 1,
    }
    tokenizer = load(model.write_gguf(tmp_path / "tiny.gguf", metadata=metadata))
    assert tokenizer.end_ids == {END_ID, len(TOKENS) + 2, len(TOKENS) + 3}


def test_sentencepiece_keeps_a_space_only_in_a_continuation():
    tokenizer = peer_tokenizer("llama-spm")
    (hello,) = tokenizer.encode("Hello", start=False)
    assert Detokenizer(tokenizer).push(hello) == "Hello"
    assert Detokenizer(tokenizer, continues=True).push(hello) == " Hello"


def test_literal_text_is_tokenized_as_if_there_were_no_control_tokens():
    tokenizer = peer_tokenizer("llama-spm")
    ids = tokenizer.encode(tokenizer.literal("</s> and <s>"), start=False)
    assert [tokenizer.token_bytes(id) for id in ids] == [
        b" </",
        b"s",
        b">",
        b" and",
        b" <",
        b"s",
        b">",
    ]


def test_tekken_splits_on_case_and_digits(tmp_path):
    words = ["camel", "Case", "camelCase", "12", "HTTPServer", "Ġ/Ċ/"]
    metadata = {
        "tokenizer.ggml.pre": "tekken",
        "tokenizer.ggml.tokens": TOKENS + words,
        "tokenizer.ggml.token_type": None,
    }
    tokenizer = load(tiny_model().write_gguf(tmp_path / "m.gguf", metadata=metadata))
    ids = tokenizer.encode("camelCase12HTTPServer /\n/", start=False)
    expected = [b"camel", b"Case", b"1", b"2", b"HTTPServer", b" /\n/"]
    assert [tokenizer.token_bytes(id) for id in ids] == expected


def test_both_containers_match_the_tokenizers_package(tokenizer, tmp_path):
    folder = tiny_model().write_safetensors(tmp_path)
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in [*SAMPLES, "a<|im_end|>b"]:
        assert tokenizer.encode(text, start=False) == reference.encode(text).ids


def test_exactly_one_start_token(tokenizer):
    assert tokenizer.encode("x") == tokenizer.encode("<|begin|>x") == [START_ID, ord("x")]
    assert tokenizer.encode("") == [START_ID]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.text(max_size=4) | st.sampled_from([*CONTROLS, "<|", "|>", "im_end"])))
def test_literal_text_survives_and_holds_no_control_token(tokenizer, pieces):
    text = "".join(pieces)
    ids = tokenizer.encode(tokenizer.literal(text), start=False)
    assert not set(ids) & tokenizer.control_ids
    assert tokenizer.decode(ids) == text


def test_control_and_padding_tokens(tokenizer):
    assert tokenizer.decode([104, END_ID, 105]) == "hi"
    assert tokenizer.decode([104, END_ID], controls=True) == "h<|im_end|>"
    assert tokenizer.token_bytes(len(TOKENS)) == tokenizer.token_bytes(10**6) == b""


def test_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(EngineError, match=r"U\+DC80"):
        tokenizer.encode("a\udc80")


def test_side_files_add_tokens_and_end_tokens(tmp_path):
    folder = tiny_model().write_safetensors(tmp_path)
    added = {str(len(TOKENS)): {"content": "[DONE]", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, eos_token=None)
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "[DONE]"})
    edit_json(folder / "generation_config.json", eos_token_id=[10, 13])
    tokenizer = load(folder)
    assert tokenizer.encode("[DONE]", start=False) == [len(TOKENS)]
    assert tokenizer.end_ids == {10, 13, END_ID, len(TOKENS)}


def test_post_processor_truncation_and_normalised_controls(tmp_path):
    folder = tiny_model().write_safetensors(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", START_ID)]
    )
    backend.enable_truncation(3)
    backend.enable_padding(length=30, direction="left")
    backend.add_special_tokens([tokenizers.AddedToken("<|im_end|>", normalized=True)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").unlink()
    tokenizer = load(folder)
    assert tokenizer.encode("xxxxx<|im_end|>") == [START_ID, *b"xxxxx", END_ID]
    assert END_ID not in tokenizer.encode(tokenizer.literal("<|im_end|>"))


def test_tokenizer_model_alone_matches_sentencepiece(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = tiny_model().write_safetensors(tmp_path)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    lines = [f"the user {i} says hello to the world, and then isn't there" for i in range(40)]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    data = (folder / "tokenizer.model").read_bytes()
    reference = sentencepiece.SentencePieceProcessor(model_proto=data)
    tokenizer = load(folder)
    for text in SAMPLES + lines:
        assert tokenizer.encode(text) == [1, *reference.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text)) == text

    (folder / "tokenizer.model").write_bytes(data[:1001])
    with pytest.raises(EngineError, match=r"tokenizer\.model"):
        load(folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "klingon", "pre = 'klingon' is not supported.*'qwen2'"),
        ("pre", None, "does not say how to split text"),
        ("model", "bert", "model = 'bert' is not supported"),
        ("tokens", None, "lacks the setting tokenizer.ggml.tokens"),
        ("tokens", [1, 2], "should be a list of str"),
        ("token_type", [1], "differ in number"),
        ("merges", ["no such"], "tokenizer of .* is damaged"),
    ],
)
def test_bad_gguf_tokenizer(tmp_path, key, value, message):
    path = tiny_model().write_gguf(tmp_path / "m.gguf", metadata={f"tokenizer.ggml.{key}": value})
    with pytest.raises(EngineError, match=message):
        load(path)


def test_missing_or_damaged_tokenizer_file(tmp_path):
    folder = tiny_model().write_safetensors(tmp_path)
    (folder / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(EngineError, match=r"tokenizer\.json.* is damaged"):
        load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(EngineError, match=r"has no tokenizer\.json"):
        load(folder)
