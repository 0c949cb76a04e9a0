"""Configuration, tokenizer and experts from other places than the weights."""

import shutil
from dataclasses import replace

import pytest

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.models import build_decoder
from engine.text import load_chat_template, load_tokenizer
from tests.formats import layouts
from tests.setups import write_converted, write_int4, write_json, write_settings, write_tiktoken
from tests.tiny_models import FAMILIES, TOKENS, tiny_model

_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def opened(path, **others):
    return open_checkpoint(str(path), **{part: str(place) for part, place in others.items()})


def refusal(path, **others):
    with pytest.raises(EngineError) as caught:
        load_tokenizer(checkpoint := opened(path, **others))
        build_decoder(checkpoint)
    return str(caught.value)


def kimi(seed=0, **settings):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "n_routed_experts": 4}
    return tiny_model("kimi_k2", seed, **sizes | {"num_hidden_layers": 2} | settings)


def origins(checkpoint):
    """The files that the routed experts are in, and those of the rest."""
    found = {True: set(), False: set()}
    for name, tensor in checkpoint.tensors.items():
        found["_exps." in name or ".experts." in name].add(tensor.path)
    return found[True], found[False]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_original_configuration_agrees_with_its_gguf(tmp_path, family):
    model = tiny_model(family, **{"rope_scaling": _LLAMA3} if family == "llama" else {})
    path = model.write_gguf(tmp_path / "m.gguf", "Q8_0")
    alone = build_decoder(opened(path))
    both = build_decoder(opened(path, config=write_settings(model, tmp_path / "original")))
    assert both.rotary.frequencies == pytest.approx(alone.rotary.frequencies)
    assert (both.max_context, both.head.weight) == (alone.max_context, alone.head.weight)
    for mine, theirs in zip(both.blocks, alone.blocks, strict=True):
        assert (mine.dense_tensors(), mine.experts) == (theirs.dense_tensors(), theirs.experts)
        if not mine.attention.state_bytes:
            assert mine.attention.scale == pytest.approx(theirs.attention.scale)
            assert mine.attention.interleaved_rotation == theirs.attention.interleaved_rotation
        assert not mine.experts or mine.feed_forward.gating == theirs.feed_forward.gating


def test_another_folder_gives_the_template_and_the_sampling_defaults(tmp_path):
    model = tiny_model()
    path = model.write_gguf(tmp_path / "m.gguf")
    folder = write_settings(replace(model, template="{{ 'theirs' }}"), tmp_path / "original")
    write_json(folder / "generation_config.json", {"temperature": 0.6, "eos_token_id": 10})

    def prompt(**others):
        checkpoint = opened(path, **others)
        return load_chat_template(checkpoint, load_tokenizer(checkpoint)).render([])

    assert prompt(config=folder) == prompt(tokenizer=folder / "tokenizer.json") == "theirs"
    assert opened(path, config=folder).sampling.temperature == 0.6
    assert 10 in load_tokenizer(opened(path, config=folder)).end_ids
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    assert prompt(config=folder) == prompt(tokenizer=path) == prompt() != "theirs"
    assert f"{folder} has no tokenizer.json" in refusal(path, tokenizer=folder)
    assert f"{tmp_path} has no config.json" in refusal(path, config=tmp_path)
    assert "There is no file or folder" in refusal(path, config=tmp_path / "lost")


def test_weights_need_nothing_beside_them(tmp_path):
    folder = tiny_model().write_safetensors(tmp_path / "model")
    (tmp_path / "bare").mkdir()
    shutil.move(folder / "model.safetensors", tmp_path / "bare")
    assert "--config-path" in refusal(tmp_path / "bare")
    checkpoint = opened(tmp_path / "bare", config=folder)
    assert (
        load_tokenizer(checkpoint).size == len(TOKENS) < build_decoder(checkpoint).vocabulary_size
    )


@pytest.mark.parametrize("container", ["gguf", "safetensors"])
def test_the_configuration_or_tokenizer_of_another_model(tmp_path, container):
    path = getattr(tiny_model("deepseek_v3"), f"write_{container}")(tmp_path / "model")
    other = write_settings(tiny_model("kimi_k2"), tmp_path / "other")
    message = f"{other / 'config.json'} comes from another model than {path}: it has 12 experts"
    assert message in refusal(path, config=other)
    (other / "tokenizer.json").unlink()
    write_tiktoken(other, [bytes([byte]) for byte in range(256)] + [b"%d!" % i for i in range(99)])
    assert f"{other / 'tiktoken.model'} comes from another model" in refusal(path, tokenizer=other)


def test_experts_beside_the_model_or_in_one_folder_with_it(tmp_path):
    model = kimi()
    base = write_int4(model, tmp_path / "base")
    experts = write_converted(model, tmp_path / "experts", parts=1)
    shards, own = sorted(experts.glob("*.safetensors")), set(base.glob("*.safetensors"))
    for place in (experts, *shards):
        routed, dense = origins(opened(base, experts=place))
        assert routed <= set(shards) and dense <= own

    # Alone, even with a copy of the base's index, it is a whole model.
    shutil.copy(base / "model.safetensors.index.json", experts)
    for place in (experts, *shards):
        assert {name for name in opened(place).tensors if "_exps" not in name} == {
            name for name in model.weights if ".experts." not in name
        }

    moved = {shutil.move(shard, base / shard.name) for shard in shards}
    assert origins(opened(base))[0] <= own
    for checkpoint in (
        opened(base, experts=base),
        opened(base, experts=max(moved)),
        opened(max(moved)),
    ):
        routed, dense = origins(checkpoint)
        assert routed <= moved and dense <= own


def test_a_base_without_experts_takes_those_in_its_folder(tmp_path):
    model = kimi()
    dense = {name: values for name, values in model.weights.items() if ".experts." not in name}
    replace(model, weights=dense).write_safetensors(tmp_path, shards=2)
    layouts.save(tmp_path / "experts.safetensors", layouts.amx_experts(model.weights, 8, 2)[0])
    assert origins(opened(tmp_path))[0] == {tmp_path / "experts.safetensors"}


def test_experts_of_another_model(tmp_path):
    base = write_int4(kimi(), tmp_path / "base")
    twin = write_converted(kimi(seed=1), tmp_path / "twin", parts=1)
    assert f"{twin} come from another model than {base}" in refusal(base, experts=twin)
    wider = write_converted(kimi(n_routed_experts=6), tmp_path / "wider", parts=1)
    assert "config.json has 6 experts, not 4" in refusal(base, experts=wider)
    (wider / "config.json").unlink()
    assert f"{wider} come from another model" in refusal(base, experts=wider)


def test_other_faults_of_an_expert_folder(tmp_path):
    model = kimi()
    base = write_int4(model, tmp_path / "base")
    experts = write_converted(model, tmp_path / "experts", parts=1)
    gguf = model.write_gguf(tmp_path / "m.gguf")
    assert "is GGUF and has its own" in refusal(gguf, experts=experts)
    assert "holds no safetensors experts" in refusal(base, experts=gguf)
    assert "There is no file or folder" in refusal(
        base, experts=experts / "model-00009.safetensors"
    )
    (experts / "model-00001.safetensors").unlink()
    assert f"{experts} lacks model-00001.safetensors" in refusal(base, experts=experts)


def test_two_sets_of_safetensors_in_one_folder(tmp_path):
    tiny_model().write_safetensors(tmp_path, "F16", shards=2)
    tiny_model().write_safetensors(tmp_path, "F32", shards=3)
    assert {tensor.format.name for tensor in opened(tmp_path).tensors.values()} == {"F32"}
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "model-00001-of-00002.safetensors, model-00001-of-00003" in refusal(tmp_path)
    chosen = opened(tmp_path / "model-00002-of-00002.safetensors")
    assert {tensor.format.name for tensor in chosen.tensors.values()} == {"F16"}
