"""gpt-oss as it is published: experts in MXFP4, with their scales in tensors of their own."""

from dataclasses import replace

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.formats import FORMATS
from engine.models import build_decoder
from tests.formats import layouts
from tests.formats.loading import loaded
from tests.tiny_models import tiny_model

GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"


def open_packed(folder, change=lambda arrays: None):
    model, rng, arrays = tiny_model("gpt_oss", num_hidden_layers=1), np.random.default_rng(0), {}
    for name, values in model.weights.items():
        if name.endswith("_proj"):
            count, columns, rows = values.shape
            shape = count, rows, columns // 32
            arrays[f"{name}_blocks"] = rng.integers(0, 256, (*shape, 16), np.uint8)
            arrays[f"{name}_scales"] = rng.integers(118, 126, shape, np.uint8)
        else:
            arrays[name] = values
    change(arrays)
    types = {name: "U8" for name, values in arrays.items() if values.dtype == np.uint8}
    layouts.save(model.write_safetensors(folder) / "model.safetensors", arrays, types)
    return build_decoder(open_checkpoint(str(folder))).blocks[0].experts, arrays


def test_the_weights_are_those_that_transformers_decodes(tmp_path):
    torch = pytest.importorskip("torch")
    decode = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    experts, arrays = open_packed(tmp_path)
    both, down = (
        decode(
            *(torch.from_numpy(arrays[name + end]) for end in ("_blocks", "_scales")),
            dtype=torch.float32,
        ).numpy()
        for name in (GATE_UP, GATE_UP.replace("gate_up", "down"))
    )
    ours, theirs = (experts.gate, experts.up, experts.down), (both[..., ::2], both[..., 1::2], down)
    for matrices, wanted in zip(ours, theirs, strict=True):
        assert matrices[0].format.name == "MXFP4"
        np.testing.assert_array_equal([loaded(each).T for each in matrices], wanted)


def test_floats_are_quantised_along_their_inputs(tmp_path):
    model = tiny_model("gpt_oss")
    checkpoint = open_checkpoint(str(model.write_safetensors(tmp_path)))
    experts = build_decoder(replace(checkpoint, quantize=FORMATS["Q8_0"])).blocks[0].experts
    assert (experts.up[3].format.name, experts.vectors.up_bias.format.name) == ("Q8_0", "F32")
    np.testing.assert_allclose(
        loaded(experts.up[3]).T, model.weights[GATE_UP][3, :, 1::2], atol=0.01
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: None, "lacks .*gate_up_proj_scales"),
        (lambda scales: scales[:, :-1], "does not go with its scales"),
        (lambda scales: scales | 255, "is damaged"),
    ],
)
def test_bad_scales_are_refused(tmp_path, change, message):
    def spoil(arrays):
        if (scales := change(arrays.pop(f"{GATE_UP}_scales"))) is not None:
            arrays[f"{GATE_UP}_scales"] = scales

    with pytest.raises(EngineError, match=message):
        loaded(open_packed(tmp_path, spoil)[0].gate[0])
