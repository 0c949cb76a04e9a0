"""Each format, as its producer's own tool writes it."""

import hashlib
import shutil
import struct
import subprocess
from functools import cache
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from platformdirs import user_cache_path

from engine.checkpoint import open_checkpoint
from engine.formats import FORMATS, OWN_FORMATS
from engine.kernels import reference
from engine.kernels.conversion import read_floats
from engine.kernels.reference import relative_error
from engine.models import build_decoder
from engine.models.tensors import Tensors
from tests.formats import layouts
from tests.formats.loading import HALF, loaded, random, run, stored, tensors_of
from tests.tiny_models import tiny_model


def saved(torch_tensors, folder, prefix):
    """The tensors of a checkpoint that the safetensors package wrote."""
    tensors_of(folder, {})
    named = {prefix + name: tensor.contiguous() for name, tensor in torch_tensors.items()}
    pytest.importorskip("safetensors.torch").save_file(named, folder / "model.safetensors")
    return Tensors(open_checkpoint(str(folder)))


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_fp8_from_transformers(tmp_path, scale_format):
    torch = pytest.importorskip("torch")
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = SimpleNamespace(weight_block_size=(128, 128), scale_fmt=scale_format)
    weights = {"gate_up_proj": random(2, 512, 128), "down_proj": random(2, 128, 256)}
    written = fp8.Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(
        {name: torch.from_numpy(values) for name, values in weights.items()}
    )
    experts = saved(written, tmp_path, "model.layers.0.mlp.experts.").experts(0, 2, 256, 128)

    scales = np.kron(written["gate_up_proj_scale_inv"].float()[1], np.ones((128, 128), "f4"))
    expected = written["gate_up_proj"][1].float().numpy() * scales
    np.testing.assert_array_equal(loaded(experts.up[1]), expected[256:])
    assert relative_error(loaded(experts.down[1]), weights["down_proj"][1]) < 2**-4


@pytest.mark.parametrize("group", [32, 128])
def test_int4_from_compressed_tensors(tmp_path, group):
    torch = pytest.importorskip("torch")
    tools = pytest.importorskip("compressed_tensors.quantization")
    arguments = tools.QuantizationArgs(num_bits=4, strategy="group", group_size=group)
    scheme = tools.QuantizationScheme(targets=["Linear"], weights=arguments)
    weight = torch.from_numpy(random(40, 256)).bfloat16()
    scale = weight.view(40, -1, group).abs().amax(2) / 7.5
    compressor = pytest.importorskip("compressed_tensors.compressors").PackedQuantizationCompressor
    written = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)

    tensors = saved(written, tmp_path, "model.layers.0.self_attn.q_proj.")
    matrix = tensors.take("attn_q.weight", 0, (40, 256))
    tensors.check_all_used()
    expected = compressor.decompress(written | {"weight_scale": scale.float()}, scheme)["weight"]
    np.testing.assert_array_equal(loaded(matrix), expected)


# KTransformers' converter needs a CPU with AMX. These are SHA-256 digests of the experts that
# convert_cpu_weights.py wrote with kt-kernel 0.7.2 for `converters_input`, by bits and parts.
KT_MODELS = {"small": (128, 512, 2, 4), "wide": (3712, 256, 1, 1)}
KT_DIGESTS = {
    "small-int4-1": "cd62ac75b6fd58e29cf8c9a28df3a974",
    "small-int4-2": "6b1bb50115206d99243924b4206b92ad",
    "small-int4-4": "14ea551ad21b1beb61bb52dd53295bda",
    "small-int8-1": "f0bf340af6aaf55b0dfd58d4de791943",
    "small-int8-2": "4bab394a4d73df564e61874fa4dc59ad",
    "small-int8-4": "ee5dbc01484f0559bec3673ada4f1524",
    "wide-int4-1": "69f2998e151f81ef1019a49f9855ec76",
    "wide-int4-2": "0b0dcb2583cc62f9d27ea22329d30f15",
    "wide-int8-1": "d54db925ea81d33f4f2731bedab5a8ff",
    "wide-int8-2": "b9fd127052c90169eb00a20f8761b5c9",
}


def converters_input(hidden, width, layers, count):
    """The experts of a Qwen3-MoE. Its other tensors took their turns at the random numbers."""
    rng, experts = np.random.default_rng(hidden), {}

    def draw(*shape):
        values = rng.standard_normal(shape, np.float32)
        if len(shape) > 1:
            values = values * shape[1] ** -0.5 * rng.uniform(0.3, 1.7, (shape[0], 1))
        return layouts.widened(layouts.bfloat16(values))

    draw(64, hidden), draw(64, hidden), draw(hidden)
    for layer in range(layers):
        for shape in [(64, hidden)] * 3 + [(hidden, 64), (32,), (2 * hidden,), (count, hidden)]:
            draw(*shape)
        for expert in range(count):
            stem = f"model.layers.{layer}.mlp.experts.{expert}"
            experts[f"{stem}.gate_proj.weight"] = draw(width, hidden)
            experts[f"{stem}.up_proj.weight"] = draw(width, hidden)
            experts[f"{stem}.down_proj.weight"] = draw(hidden, width)
    return experts


@pytest.mark.parametrize("case", KT_DIGESTS)
def test_the_amx_writer_of_these_tests_gives_kt_kernels_bytes(case):
    model, method, parts = case.split("-")
    arrays, _ = layouts.amx_experts(
        converters_input(*KT_MODELS[model]), int(method[-1]), int(parts)
    )
    digest = hashlib.sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
    assert digest.hexdigest()[:32] == KT_DIGESTS[case]


@pytest.mark.parametrize("case", KT_DIGESTS)
def test_folders_from_kt_kernel(case):
    folder = user_cache_path("windlass-tests") / "kt-kernel-0.7.2" / case
    if not folder.exists():
        pytest.skip(f"needs the converter's output in {folder}")
    model, method, parts = case.split("-")
    base = str(folder.with_name(model))
    alone = build_decoder(open_checkpoint(str(folder)))
    beside = build_decoder(open_checkpoint(base, experts=str(folder)))
    original = build_decoder(open_checkpoint(base)).blocks[-1].experts

    for role, axis in (("gate", 0), ("up", 0), ("down", 1)):
        weights = loaded(getattr(original, role)[-1])
        _, expected = layouts.amx(weights, int(method[-1]), int(parts), axis)
        result = loaded(getattr(alone.blocks[-1].experts, role)[-1])
        np.testing.assert_allclose(result, expected, **HALF)
        step = abs(weights).max(axis=1, keepdims=True) / {"int4": 7, "int8": 127}[method]
        assert (abs(result - weights) < 0.6 * step).all()
    np.testing.assert_array_equal(run(alone, range(20)), run(beside, range(20)))


def test_nvfp4_against_the_gguf_package(tmp_path):
    tensor, weights = reference.random_tensor(
        tmp_path, FORMATS["NVFP4"], (9, 320), np.random.default_rng(0)
    )
    np.testing.assert_array_equal(read_floats(tensor), weights)


@pytest.fixture(scope="module")
def llama_quantize(tmp_path_factory):
    """Returns a tiny Kimi in F32, and a function that gives it experts of a type."""
    program = shutil.which("llama-quantize")
    if program is None:
        pytest.skip("needs llama.cpp's llama-quantize on the PATH")
    folder = tmp_path_factory.mktemp("llama-quantize")
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = tiny_model("kimi_k2", hidden_size=256, num_hidden_layers=2, **experts)
    source = model.write_gguf(folder / "source.gguf")
    names = [name.encode() for name in model.gguf_tensors() if "_exps" in name]
    importance = struct.pack("<i", len(names))
    for name in names:
        importance += struct.pack(f"<i{len(name)}sii512f", len(name), name, 1, 512, *[1.0] * 512)
    (folder / "imatrix").write_bytes(importance)

    @cache
    def quantize(kind, gates=None):
        rules = f"gate_exps={gates or kind}", f"_exps={kind}", ".=f32"
        options = [word for rule in rules for word in ("--tensor-type", rule.lower())]
        options += ["--imatrix", folder / "imatrix"] if kind.startswith("IQ") else []
        command = [program, *options, source, folder / f"{kind}.gguf", "Q8_0", "1"]
        subprocess.run(command, check=True, capture_output=True)
        return open_checkpoint(str(folder / f"{kind}.gguf"))

    return model, quantize


# The two IQ1 types go in one file, since the program takes ten seconds to set up their codebook.
@pytest.mark.parametrize("kind", [name for name in FORMATS if name not in {*OWN_FORMATS, "IQ1_M"}])
def test_every_type_from_llama_quantize(llama_quantize, tmp_path, kind):
    model, quantize = llama_quantize
    gates = "IQ1_M" if kind == "IQ1_S" else kind
    checkpoint = quantize(kind, gates)
    decoder = build_decoder(checkpoint)
    experts = decoder.blocks[1].experts
    assert (experts.gate[0].format.name, experts.down[0].format.name) == (gates, kind)

    # The same weights as floats, by the gguf package, which other tests tie to transformers.
    floats = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(checkpoint.path).tensors
    }
    twin = model.write_gguf(tmp_path / "twin.gguf", tensors=floats)
    expected = run(build_decoder(open_checkpoint(str(twin))), range(70))
    assert relative_error(run(decoder, range(70)), expected) < 0.02


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K"])
def test_quantize_is_no_worse_than_llama_quantize(llama_quantize, tmp_path, kind):
    model, quantize = llama_quantize
    name = "blk.1.ffn_up_exps.weight"
    weights, theirs = model.gguf_tensors()[name], loaded(quantize(kind).tensors[name])
    ours = loaded(stored(tmp_path, weights).recoded(FORMATS[kind]))
    if kind == "Q4_K":
        assert relative_error(ours, weights) < relative_error(theirs, weights)
    else:
        np.testing.assert_array_equal(ours, theirs)
