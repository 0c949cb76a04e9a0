"""Well-formed files that hold absurd values give a sound model or an error, in little memory."""

import json
import struct
import tracemalloc
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import Settings
from engine.api.opening import describe_layers, open_files
from engine.checkpoint.gguf_header import read_gguf_header
from engine.checkpoint.safetensors_header import read_safetensors_header
from engine.errors import EngineError
from engine.placement.planner import Request, place
from engine.placement.sizes import MIB
from engine.text import load_tokenizer
from tests.placement.described import machine
from tests.setups import write_converted, write_int4, write_tiktoken
from tests.tiny_models import tiny_model

NUMBERS = [0, -1, 1, 3, 32, 2**31 - 1, 2**32 + 32, 2**62]
VALUES = [*NUMBERS, 2**64, 10**400, 0.5, 1e308, float("nan"), True, None, "", "I8", [], [[]], {}]
SIZES = {"hidden_size": 128, "moe_intermediate_size": 128, "n_routed_experts": 4}
MODEL = tiny_model("kimi_k2", num_hidden_layers=2, **SIZES)


@contextmanager
def memory_cap(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def use(path, **others):
    checkpoint = open_files(str(path), Settings(**others), None)
    decoder = describe_layers(checkpoint, Settings())
    for tensor in checkpoint.tensors.values():
        assert type(tensor.offset) is int
        assert 0 < tensor.offset <= tensor.path.stat().st_size - tensor.nbytes
    place(decoder, Request(), machine())
    load_tokenizer(checkpoint)


def spoil(document, random):
    """Replace or remove one value, at any depth."""
    key = random.choice(list(document) if isinstance(document, dict) else range(len(document)))
    if isinstance(document[key], dict | list) and document[key] and random.random() < 0.85:
        spoil(document[key], random)
    elif random.random() < 0.1:
        del document[key]
    else:
        document[key] = random.choice(VALUES)
    return document


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("absurd")
    write_tiktoken(write_int4(MODEL, folder / "base"))
    write_converted(MODEL, folder / "experts", parts=1)
    use(folder / "base", expert_path=str(folder / "experts"))
    return folder


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.randoms(use_true_random=True))
def test_in_safetensors_folders(folder, random):
    paths = sorted([*folder.glob("*/*.json"), *folder.glob("*/*.safetensors")])
    path = random.choice([*paths, *[folder / "base" / "config.json"] * 4])
    original = path.read_bytes()
    if path.suffix == ".json":
        path.write_text(json.dumps(spoil(json.loads(original), random)))
    else:
        end = 8 + int.from_bytes(original[:8], "little")
        header = json.dumps(spoil(json.loads(original[8:end]), random)).encode()
        path.write_bytes(struct.pack("<Q", len(header)) + header + original[end:])
    converted = path.parent.name == "experts" or random.random() < 0.3
    try:
        with memory_cap(32 * MIB), suppress(EngineError):
            use(folder / "base", expert_path=str(folder / "experts") if converted else None)
    finally:
        path.write_bytes(original)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sampled_from(sorted(MODEL.gguf_metadata())), st.sampled_from([*NUMBERS[:-2], 1e30, "x"]))
def test_in_gguf_settings(folder, key, value):
    if key != "general.architecture":
        path = MODEL.write_gguf(folder / "m.gguf", metadata={key: value})
        with memory_cap(32 * MIB), suppress(EngineError):
            use(path)


def test_a_header_of_millions_of_empty_lists(tmp_path):
    header = b'{"t":[' + b"[]," * 3_000_000 + b"[]]}"
    (tmp_path / "m").write_bytes(struct.pack("<Q", len(header)) + header)
    with memory_cap(32 * MIB), pytest.raises(EngineError, match="over 4,194,304 values"):
        read_safetensors_header(tmp_path / "m")


@pytest.mark.parametrize("counts", [(1 << 40, 0), (0, 1 << 40), (1 << 18, 1 << 16)])
def test_counts_that_the_file_cannot_hold(tmp_path, counts):
    (tmp_path / "m").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, *counts) + bytes(4096))
    with memory_cap(MIB), pytest.raises(EngineError, match=r"over the limit|cut off"):
        read_gguf_header(tmp_path / "m")
