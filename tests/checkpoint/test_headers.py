import json
import struct
from contextlib import suppress

import gguf
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.checkpoint import open_checkpoint
from engine.checkpoint.gguf_header import read_gguf_header
from engine.checkpoint.safetensors_header import read_safetensors_header
from engine.errors import EngineError
from engine.models import build_decoder
from engine.text import load_chat_template, load_tokenizer
from tests.tiny_models import tiny_model

Kind = gguf.GGUFValueType


def stored_bytes(tensor):
    return tensor.path.read_bytes()[tensor.offset : tensor.offset + tensor.nbytes]


def string(text):
    return struct.pack("<Q", len(text)) + text


def gguf_start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor_entry(name=b"t", shape=(32,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def safetensors_bytes(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return string(text)


@pytest.mark.parametrize(("version", "alignment"), [(2, 32), (3, 256)])
def test_gguf_header_matches_the_gguf_package(tmp_path, version, alignment):
    path = tmp_path / "all.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(alignment)
    for kind in set(Kind) - {Kind.ARRAY}:
        value = {"STRING": "é🦊", "BOOL": True}.get(kind.name, -7 if kind.name[0] != "U" else 200)
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, Kind.ARRAY, kind)
    rng = np.random.default_rng(0)
    for kind, (_, size) in gguf.GGML_QUANT_SIZES.items():
        writer.add_tensor(
            kind.name, rng.integers(256, size=(2, 3, size), dtype=np.uint8), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])

    header, reference = read_gguf_header(path), gguf.GGUFReader(path)
    fields = {
        key: f.contents() for key, f in reference.fields.items() if not key.startswith("GGUF")
    }
    assert header.metadata.values == fields
    assert [(t.name, t.shape[::-1], t.format.name, t.offset, t.nbytes) for t in header.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.data_offset, t.n_bytes)
        for t in reference.tensors
    ]


def test_safetensors_header_matches_the_safetensors_package(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    arrays = {
        "f32": np.arange(6, dtype=np.float32).reshape(2, 3),
        "f16": np.arange(30, dtype=np.float16).reshape(2, 3, 5),
        "i32": np.arange(4, dtype=np.int32),
        "scalar": np.array(3, np.float32),
        "empty": np.zeros((0, 2), np.int8),
    }
    save_file(arrays, tmp_path / "m.safetensors", {"format": "pt"})
    tensors = read_safetensors_header(tmp_path / "m.safetensors")
    assert {t.name: (t.shape, stored_bytes(t)) for t in tensors} == {
        name: (array.shape, array.tobytes()) for name, array in arrays.items()
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut off"),
        (b"<!DOCTYPE html>" * 4, "not a GGUF file"),
        (gguf_start(version=1), "GGUF version 1"),
        (gguf_start(version=3 << 24), "big-endian"),
        (gguf_start(tensors=1 << 60), "tensors, over the limit"),
        (gguf_start(keys=1 << 60), "settings, over the limit"),
        (gguf_start(keys=1) + struct.pack("<Q", 2**64 - 1), "header claims over"),
        (
            gguf_start(keys=1) + string(b"k") + struct.pack("<IIQ", 9, 8, 1 << 40),
            "items in an array",
        ),
        (gguf_start(keys=1) + string(b"k") + struct.pack("<IIQ", 9, 9, 1), "nested or unknown"),
        (
            gguf_start(keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 0),
            "alignment = 0",
        ),
        (gguf_start(1) + tensor_entry(shape=(1,) * 9), "9 axes"),
        (gguf_start(1) + tensor_entry(shape=(1 << 62,) * 4), "cut off"),
        (gguf_start(1) + tensor_entry(offset=1 << 63), "cut off"),
        (
            gguf_start(1) + tensor_entry(kind=999),
            "tensor 't' has a type that standard GGUF does not",
        ),
        (gguf_start(1) + tensor_entry(kind=12), "partial Q4_K blocks"),
        (gguf_start(2) + tensor_entry() + tensor_entry(offset=128), "same name"),
        (gguf_start(2) + tensor_entry() + tensor_entry(b"u", offset=64), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_gguf_header(tmp_path, data, message):
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(EngineError, match=rf"bad\.gguf.*{message}"):
        read_gguf_header(tmp_path / "bad.gguf")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut off"),
        (b"<!DOCTYPE html>", "not a safetensors file"),
        (safetensors_bytes({})[:-1], "cut off"),
        (safetensors_bytes(b"{oops"), "invalid JSON"),
        (safetensors_bytes(b"[" * 100_000), "invalid JSON"),
        (safetensors_bytes([]), "not an object"),
        (safetensors_bytes({"t": 3}), "should be an object"),
        *(
            (
                safetensors_bytes({"t": {"dtype": "F32", "shape": shape, "data_offsets": at}}),
                message,
            )
            for shape, at, message in [
                ([-1], [0, 4], "impossible"),
                ([1], [4, 0], "impossible"),
                ([1], [0], "impossible"),
                ([1.5], [0, 4], "list of int"),
                ([2], [0, 4], "4 bytes for 2 F32 values"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_safetensors_header(tmp_path, data, message):
    (tmp_path / "bad.safetensors").write_bytes(data)
    with pytest.raises(EngineError, match=rf"bad\.safetensors.*{message}"):
        read_safetensors_header(tmp_path / "bad.safetensors")


def test_checkpoint_larger_than_ram(tmp_path):
    if not hasattr(tmp_path.stat(), "st_blocks"):
        pytest.skip("truncate makes no sparse file here")
    size = 2 * psutil.virtual_memory().total // 128 * 128
    entries = {
        "huge": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]},
        "last": {"dtype": "F32", "shape": [32], "data_offsets": [size, size + 128]},
    }
    start = gguf_start(2) + tensor_entry(b"huge", (size // 4,)) + tensor_entry(b"last", offset=size)
    for read, header in [
        (read_safetensors_header, safetensors_bytes(entries)),
        (lambda path: read_gguf_header(path).tensors, start + bytes(-len(start) % 32)),
    ]:
        with (tmp_path / "huge").open("w+b") as file:
            file.write(header)
            file.seek(len(header) + size)
            file.write(bytes(range(128)))
            file.flush()
            file.seek(read(tmp_path / "huge")[-1].offset)
            assert file.read() == bytes(range(128))
        (tmp_path / "huge").unlink()


@pytest.fixture(scope="module", params=["tiny.gguf", "model.safetensors", "config.json"])
def victim(request, tmp_path_factory):
    """A good model's file, its bytes, and the length of the part that is parsed."""
    model = tiny_model(num_hidden_layers=1, rope_scaling={"rope_type": "yarn", "factor": 2.0})
    path = model.write_safetensors(tmp_path_factory.mktemp("fuzz")) / request.param
    if request.param == "tiny.gguf":
        model.write_gguf(path)
    offsets = [tensor.offset for tensor in open_checkpoint(str(path)).tensors.values()]
    data = path.read_bytes()
    return path, data, len(data) if request.param == "config.json" else min(offsets)


@settings(derandomize=True, max_examples=250, deadline=None)
@given(st.randoms(use_true_random=True))
def test_damage_gives_a_sound_model_or_an_engine_error(victim, random):
    path, original, parsed = victim
    data = bytearray(original)
    for _ in range(random.randint(1, 2)):
        data[random.randrange(parsed)] = random.choice([*b"\0\1\xff019-", random.randrange(256)])
    path.write_bytes(data)
    with suppress(EngineError):
        checkpoint = open_checkpoint(str(path))
        decoder = build_decoder(checkpoint)
        for tensor in decoder.blocks[0].dense_tensors() + decoder.blocks[0].experts.down:
            assert tensor.offset + tensor.nbytes <= tensor.path.stat().st_size
        assert np.isfinite(decoder.rotary.frequencies).all()
        tokenizer = load_tokenizer(checkpoint)
        tokenizer.encode(load_chat_template(checkpoint, tokenizer).render([{"content": "hi"}]))
