import pytest

from engine import EngineError, Settings
from engine.api.model import Model
from tests.tiny_models import tiny_model


def model(path, **settings):
    notes = []
    return Model(str(path), Settings("cpu", **settings), notes.append, notes.append), notes


def test_quantize_converts_floats_and_says_when_it_cannot(tmp_path):
    tiny = tiny_model("qwen3_moe")
    converted, notes = model(tiny.write_safetensors(tmp_path / "m", "BF16"), quantize="q4_0")
    assert (converted.decoder.blocks[0].experts.up[0].format.name, notes) == ("Q4_0", [])
    assert converted.placement.ram.converted == converted.placement.ram.experts > 0
    _, (note,) = model(tiny.write_gguf(tmp_path / "m.gguf", "Q8_0"), quantize="q4_0")
    assert note.startswith("Most weights stay Q8_0")


@pytest.mark.parametrize("settings", [{"quantize": "q3_k"}, {"deferred_experts": -1}])
def test_bad_settings(tmp_path, settings):
    with pytest.raises(EngineError, match="must be"):
        model(tiny_model().write_gguf(tmp_path / "m.gguf"), **settings)
