"""Several ranks, each a process, give one rank's logits."""

import itertools
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.formats import FORMATS
from engine.kernels import reference
from engine.layers.deferral import defer_experts
from engine.models import build_decoder
from engine.parallel.process import WorkerProcess
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.placement.team import Team
from engine.runtime.relay import TeamMemory
from engine.runtime.step import Span, StateSlots
from tests.tiny_models import FAMILIES, tiny_model

PLAN = Plan(256, ThreadPlan(1), step_tokens=96)
ONE, OTHER = [2, 0], [1]
SLOTS = [StateSlots(slot, slot ^ 1) for slot in range(4)]
STEPS = [
    [Span(range(40), 0, ONE, 0, SLOTS[0])],
    [Span(range(40, 70), 40, ONE, 20, SLOTS[1]), Span(range(100, 120), 0, OTHER, 1, SLOTS[2])],
    [Span([70, 71], 70, ONE, 2, SLOTS[0]), Span([120], 20, OTHER, 1, SLOTS[3])],
    *([Span([token], token, ONE, 1, SLOTS[1 - token % 2])] for token in range(72, 76)),
]
# Each sequence's ids count up.
STEPS = [
    [replace(s, before=range(s.tokens[0] - min(s.start, 2), s.tokens[0])) for s in step]
    for step in STEPS
]
# Uneven, so that with four ranks one of them gets no part of some layers.
SHARES = {2: (1.0, 1.0), 3: (2.0, 1.0, 1.0), 4: (0.3, 2.0, 1.0, 1.0)}
SHAPES = {
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "hidden_size": 256,
    "intermediate_size": 128,
}


@pytest.fixture(scope="module")
def logits():
    with ExitStack() as stack:
        workers = [stack.enter_context(WorkerProcess("tests.models.rank_worker")) for _ in range(4)]

        def run(decoder, team):
            memory = TeamMemory.allocate(decoder, team) if team.ranks > 1 else None
            for rank in range(team.ranks):
                workers[rank].send((decoder, team, rank, memory, STEPS))
            turns = itertools.cycle(workers)
            while True:
                with suppress(TimeoutError):
                    result = next(turns).receive(0.01)
                    assert not isinstance(result, str), result
                    return result

        yield run


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.triton)])
def device(request):
    if request.param == "gpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def plan_for(device, blocks, resident, first_block=0):
    gpu = GpuPlan(0, first_block, (0,) * first_block + (resident,) * (blocks - first_block))
    return replace(PLAN, gpu=gpu) if device == "gpu" else PLAN


def tensor_team(device, ranks, first_block=0):
    """On a GPU, some experts stay in RAM, and the last of four ranks holds none."""
    plans = (plan_for(device, 4, resident, first_block) for resident in (1, 2, 1, 0)[:ranks])
    return Team(tuple(plans), SHARES[ranks])


def layer_team(device, cuts):
    sizes = np.diff([0, *cuts, 4]).tolist()
    return Team(tuple(plan_for(device, size, 3, size // 3) for size in sizes), cuts=cuts)


def load(tmp_path, family, **settings):
    if "linear_attention" in tiny_model(family).config.get("layer_types", ()):
        heads = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
        settings |= heads | {"layer_types": ["linear_attention", "full_attention"] * 2}
    model = tiny_model(family, **SHAPES | settings)
    # Its GGUF has value heads in another order, which is harder to cut.
    write = model.write_gguf if family == "qwen3_5_moe_text" else model.write_safetensors
    path = write(tmp_path / "model")
    return build_decoder(open_checkpoint(str(path)))


def assert_agree(result, expected, tolerance):
    """Rounding may tip one near-tie in routing, so a row or two may stand apart."""
    errors = np.sort(
        [reference.relative_error(*rows) for rows in zip(result, expected, strict=True)]
    )
    assert errors[-3] < tolerance, errors
    assert errors[-1] < 0.5, errors


def check(logits, decoder, teams, tolerance):
    expected = logits(decoder, Team((PLAN,)))
    for team in teams:
        assert_agree(logits(decoder, team), expected, tolerance)


# The reference is the CPU. A GPU's large steps work in float16.
TOLERANCE = {"cpu": 5e-4, "gpu": 5e-3}


@pytest.mark.parametrize("family", FAMILIES)
def test_tensor_parallelism(logits, tmp_path, family, device):
    teams = [tensor_team(device, ranks) for ranks in SHARES]
    check(logits, load(tmp_path, family), teams, TOLERANCE[device])


def test_biases_and_a_single_kv_head(logits, tmp_path, device):
    decoder = load(tmp_path, "llama", attention_bias=True, num_key_value_heads=1)
    check(logits, decoder, [tensor_team(device, 4)], TOLERANCE[device])


def test_layer_splits_and_leading_blocks_on_the_cpu(logits, tmp_path, device):
    teams = [layer_team(device, (3,)), layer_team(device, (1, 2, 3)), tensor_team(device, 2, 1)]
    check(logits, load(tmp_path, "granitemoe"), teams, TOLERANCE[device])


def test_latent_attention_in_a_layer_split(logits, tmp_path, device):
    decoder = load(tmp_path, "deepseek_v3")
    check(logits, decoder, [layer_team(device, (2,)), tensor_team(device, 3, 2)], TOLERANCE[device])


def test_a_shared_selection_stays_on_its_device(logits, tmp_path, device):
    decoder = load(tmp_path, "glm_moe_dsa")
    assert decoder.entry_blocks == [0, 1]
    teams = [Team((plan_for(device, 1, 3), plan_for(device, 3, 3)), cuts=(1,))]
    check(logits, decoder, [*teams, tensor_team(device, 2, 1)], TOLERANCE[device])


def test_deferred_experts_stay_on_their_device(logits, tmp_path, device):
    plain = load(tmp_path, "deepseek_v3", first_k_dense_replace=0)
    decoder = defer_experts(plain, 2)
    check(logits, decoder, [tensor_team(device, 2), tensor_team(device, 4)], TOLERANCE[device])
    # Blocks 0 and 1 are together, and 2 has only the last block after it.
    pair = defer_experts(replace(plain, blocks=plain.blocks[:3]), 2).blocks[:2]
    first_only = replace(plain, blocks=pair + plain.blocks[2:])
    split = Team((plan_for(device, 2, 3),) * 2, cuts=(2,))
    assert_agree(logits(decoder, split), logits(first_only, Team((PLAN,))), TOLERANCE[device])


def test_cuts_fall_between_quantisation_blocks(logits, tmp_path):
    decoder = load(tmp_path, "llama", head_dim=96, num_key_value_heads=8, intermediate_size=768)
    folder, rng = tmp_path / "blocks", np.random.default_rng(0)
    folder.mkdir()

    def quantised(stored, format):
        return reference.random_tensor(folder, FORMATS[format], stored.shape, rng)[0]

    blocks = []
    for block in decoder.blocks:
        attention, mlp = block.attention, block.feed_forward
        output = replace(attention.output, weight=quantised(attention.output.weight, "Q8_0"))
        mlp = replace(mlp, down=quantised(mlp.down, "Q4_K"))
        blocks.append(replace(block, attention=replace(attention, output=output), feed_forward=mlp))
    decoder = replace(decoder, blocks=tuple(blocks))
    teams = [tensor_team("cpu", ranks) for ranks in SHARES]

    widths = [
        teams[-1].part(decoder, rank).blocks[0].feed_forward.down.shape[1] for rank in range(4)
    ]
    assert widths == [0, 512, 0, 256]
    check(logits, decoder, teams, 0.02)  # int8 activations
