"""From arrays to files, and from there to the weights and logits that the engine has."""

import itertools

import numpy as np

from engine.checkpoint import open_checkpoint
from engine.formats import FORMATS
from engine.kernels.mapped_files import MappedFiles
from engine.kernels.reference import decode
from engine.models.tensors import Tensors
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from engine.weights import StoredTensor
from tests.formats import layouts

NAME = "model.layers.0.self_attn.q_proj.weight"
# A float16 scale has 11 bits.
HALF = {"rtol": 2**-11, "atol": 4e-6}


def random(*shape):
    rng = np.random.default_rng(0)
    return np.float32(rng.standard_normal(shape) * rng.uniform(0.003, 0.1, (*shape[:-1], 1)))


def tensors_of(folder, arrays, types=None, config='{"model_type": "llama"}'):
    layouts.save(folder / "model.safetensors", arrays, types)
    (folder / "config.json").write_text(config, encoding="utf-8")
    return Tensors(open_checkpoint(str(folder)))


def matrix_of(folder, stored, **options):
    tensors = tensors_of(folder, {NAME + end: array for end, array in stored.items()}, **options)
    matrix = tensors.take("attn_q.weight", 0, (None, None))
    tensors.check_all_used()
    return matrix


def stored(folder, weights, format="F32"):
    (folder / "w").write_bytes(weights.tobytes())
    return StoredTensor("w", folder / "w", 0, weights.shape, FORMATS[format])


def run(decoder, tokens):
    """The logits of a prompt, and then of its last tokens one by one."""
    plan = Plan(128, ThreadPlan(1), step_tokens=128, step_outputs=128)
    runner, edges = ModelRunner(decoder, plan), [0, *range(len(tokens) - 3, len(tokens) + 1)]
    spans = (Span(tokens[a:b], a, [1, 0], b - a) for a, b in itertools.pairwise(edges))
    return np.vstack([runner.step([span]).copy() for span in spans])


_FILES = MappedFiles()


def loaded(stored):
    """The weights that the kernels would see."""
    data = np.empty(stored.nbytes, np.uint8)
    _FILES.read([(stored, data)])
    return decode(data.reshape(stored.as_matrix().shape[0], -1), stored.format).reshape(
        stored.shape
    )
