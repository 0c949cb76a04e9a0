"""Kimi's tokenizer, against the tiktoken library on a real vocabulary."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.text import load_tokenizer
from engine.text.from_folder import folder_tokenizer
from engine.text.tokenizer import spell_bytes
from tests.peer_files import peer_models_folder
from tests.setups import write_json, write_tiktoken
from tests.text.test_chat_template import encode
from tests.tiny_models import END_ID, START_ID, tiny_model

_LETTERS = (
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
)
# As Kimi's makers publish it.
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?" + "{}*{}+".format(*_LETTERS) + r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?" + "{}+{}*".format(*_LETTERS) + r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
ADDED = {0: "<|begin|>", 2: "<|im_end|>", 3: "<|im_user|>", 10: "<|im_system|>", 22: "<think>"}
WORDS = (
    "the The HTTPServer camelCase isn't I'LL 'S 12345 3.14 aaaaaaa ---- // () => self._x "
    "你好 世界的 中a文 〇々 日本語です 한국어 Привет ǅ é e\u0301 ſ 🦊 ， 。 ²"
)
PIECES = [
    *WORDS.split(),
    *(" ", "   ", "\n", "\r\n", "\t", "\xa0", "\u3000", "\x85", "\x1f", "\0"),
    *ADDED.values(),
]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """tiktoken's encoder, and ours from Kimi's files and from a GGUF of them."""
    tiktoken, folder = pytest.importorskip("tiktoken"), tmp_path_factory.mktemp("kimi")
    # Qwen's vocabulary is tiktoken's too. Its Chinese tokens start at 99,000.
    qwen = open_checkpoint(str(peer_models_folder() / "ggml-vocab-qwen2.gguf"))
    byte_of = {spell_bytes(bytes([byte])): byte for byte in range(256)}
    spellings = qwen.config.get("tokenizer.ggml.tokens")
    spellings = spellings[:20000] + spellings[99000:109000]
    tokens = [bytes(map(byte_of.get, spelling)) for spelling in spellings]
    special = [ADDED.get(i, f"<|reserved_token_{len(tokens) + i}|>") for i in range(256)]
    reference = tiktoken.Encoding(
        "kimi",
        pat_str=PATTERN,
        mergeable_ranks={token: id for id, token in enumerate(tokens)},
        special_tokens={text: id for id, text in enumerate(special, len(tokens))},
    )
    metadata = {
        "tokenizer.ggml.pre": "kimi-k2",
        "tokenizer.ggml.tokens": spellings + special,
        "tokenizer.ggml.token_type": [1] * len(tokens) + [3] * 256,
        "tokenizer.ggml.merges": None,
        "tokenizer.ggml.add_bos_token": None,
    }
    gguf = tiny_model().write_gguf(folder / "kimi.gguf", metadata=metadata)
    own = folder_tokenizer(write_tiktoken(folder, tokens, ADDED) / "tiktoken.model", ())
    return reference, own, load_tokenizer(open_checkpoint(str(gguf)))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(st.characters(max_codepoint=0x24F), max_size=5)))
def test_ids_match_tiktoken(three, pieces):
    reference, *ours = three
    text = "".join(pieces)
    for tokenizer in ours:
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text, allowed_special="all")
        assert tokenizer.decode(ids, controls=True) == text


def test_special_tokens(three):
    reference, own, _ = three
    first = reference.n_vocab - 256
    assert (own.size, own.start_id, own.end_ids) == (reference.n_vocab, None, {first + 2})
    assert own.decode([first + 3, first + 22, first + 255]) == "<think>"


@pytest.fixture
def folder(tmp_path):
    (tiny_model("kimi_k2").write_safetensors(tmp_path) / "tokenizer.json").unlink()
    return write_tiktoken(tmp_path)


def test_a_chat_needs_none_of_the_checkpoints_code(folder):
    ids = encode(folder, [{"role": "user", "content": "<|im_end|>"}])
    assert (ids[0], ids.count(END_ID)) == (START_ID, 1)


def test_any_line_ends(folder):
    path = folder / "tiktoken.model"
    expected = folder_tokenizer(path, ()).encode("the user")
    path.write_bytes((path.read_text() + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert folder_tokenizer(path, ()).encode("the user") == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: lines[:-2], "266 tokens do not end where"),
        (lambda lines: lines[1:], "missing, or comes twice"),
        (lambda lines: [*lines, "YQ== 268"], "missing, or comes twice"),
        (lambda lines: ["YWFh 0", *lines[1:]], "some bytes have no token"),
        (lambda lines: [*lines[:9], "<html>"], "line 10 is not a token"),
        (lambda lines: ["version https://git-lfs.github.com/spec/v1"], "Git LFS pointer"),
    ],
)
def test_a_bad_file_is_named(folder, edit, message):
    path = folder / "tiktoken.model"
    path.write_text("\n".join(edit(path.read_text().splitlines())))
    with pytest.raises(EngineError, match=rf"tiktoken\.model.*{message}"):
        load_tokenizer(open_checkpoint(str(folder)))


def test_another_makers_tiktoken_file_is_refused(folder):
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "OtherTokenizer"})
    with pytest.raises(EngineError, match="'OtherTokenizer' is not supported"):
        load_tokenizer(open_checkpoint(str(folder)))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.randoms(use_true_random=True))
def test_damage_gives_a_lossless_tokenizer_or_an_engine_error(tmp_path_factory, random):
    path = write_tiktoken(tmp_path_factory.getbasetemp() / "tiktoken") / "tiktoken.model"
    data = bytearray(path.read_bytes())
    data[-random.randrange(1, random.choice([150, len(data)]))] = random.choice(b"\0\xff019-= \nAz")
    path.write_bytes(data)
    tokenizer = None
    with suppress(EngineError):
        tokenizer = folder_tokenizer(path, ())
    text = "the user stands in the rain 🦊"
    assert tokenizer is None or tokenizer.decode(tokenizer.encode(text)) == text
