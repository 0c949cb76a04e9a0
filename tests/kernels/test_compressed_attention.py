"""DeepSeek V4's attention, against plain numpy over whole sequences."""

from dataclasses import replace

import numpy as np
import pytest

from engine.kernels import reference
from engine.kernels.ops import CompressedHeads, Pooling
from tests.kernels.test_attention import EPS
from tests.kernels.test_indexer import placed, pooled, random_pooling, slots_for, turn, with_passes
from tests.kernels.test_sparse_attention import Selecting

SIZE, TURNING = 32, {"turned": range(16, 32), "interleaved": True, "rotary": range(4, 20)}


def attend(queries, rows, keys, heads, sees_keys, frequencies):
    own = Pooling(SIZE, 1, None, EPS, **TURNING)
    queries = turn(reference.rms_norm(queries, 1, EPS), own, frequencies)
    rows = turn(reference.rms_norm(rows[:, None], heads.row_norm, EPS), own, frequencies)[:, 0]
    back = np.subtract.outer(range(len(rows)), range(len(rows)))
    rows, sees = (
        np.vstack([rows, keys]),
        np.hstack([(back >= 0) & (back < heads.window), sees_keys]),
    )
    scores = np.where(sees[:, None], queries @ rows.T * heads.scale, -np.inf)
    sinks = np.tile(heads.sinks[:, None], (len(queries), 1, 1))
    means = reference.softmax(np.dstack([scores, sinks]))[..., :-1] @ rows
    return turn(means, own, frequencies, -1).reshape(len(queries), -1)


@pytest.mark.parametrize(
    ("window", "group", "kept", "steps"),
    [
        (5, 0, 0, [(9, 2), (1, 1), (3, 0)]),
        (7, 4, 2, [(13, 1), (1, 1), (4, 0)]),
        (40, 3, 0, [(9, 0), (1, 0)]),
        (128, 128, 0, [(127, 3), (1, 1), (140, 130), (1, 1), (8, 0)]),
        (128, 4, 70, [(300, 3), (1, 1), (7, 0)]),
    ],
)
def test_windows_and_pooled_keys(bench, window, group, kept, steps):
    if bench.interpreted and window > 100:
        pytest.skip("too slow in the interpreter")
    ops, count = bench.ops, 3 if bench.on_gpu else 33
    sequences = Selecting(bench, steps, kept or 999, group or 999)
    sequences.unused, frequencies = 4, sequences.rotary.frequencies
    pooling, inputs = random_pooling(
        bench, SIZE, group or 999, False, True, overlaps=kept > 0, **TURNING
    )
    norm, sinks = 1 + bench.normal(SIZE) / 4, 2 * bench.normal(count)
    heads = CompressedHeads(
        count, SIZE, window, 0.3, norm, EPS, sinks, TURNING["rotary"], None, kept > 0
    )
    queries = bench.normal(2, sequences.length, count, SIZE)
    rows, projected = (bench.normal(2, sequences.length, n) for n in (32 + SIZE, inputs))
    expected = []
    for which in range(2):
        keys = pooled(projected[which], pooling, frequencies) if group else np.zeros((0, SIZE))
        sees = sequences.masks[which, :, pooling.group - 1 :: pooling.group]
        expected.append(attend(queries[which], rows[which, :, 32:], keys, heads, sees, frequencies))
    heads = replace(placed(bench, heads), keys=placed(bench, pooling) if group else None)
    pages = ops.kv_pages(sequences.pages, pooling) if group else None
    states = slots_for(bench, pooling, inputs) if group else None
    windows = bench.poisoned(6, (window - 1) * SIZE // 2)
    readout, readout_weights = bench.tensor("F32", 32, count * SIZE)

    for batch, where in with_passes(bench, sequences):
        tokens = len(where[0])
        own = bench.put(queries[where].reshape(tokens, -1)), bench.put(rows[where])
        unpooled, out = bench.put(projected[where]), ops.operand("attended", tokens, count * SIZE)
        if group:
            ops.run(lambda: ops.pool_keys(unpooled, heads.keys, pages, states, batch))  # noqa: B023
        ops.run(lambda: ops.compressed_attention(*own, heads, windows, pages, batch, out))  # noqa: B023

        wanted = np.stack(expected)[where] @ readout_weights.T
        error = reference.relative_error(bench.product(out, tokens, readout), wanted)
        assert error < (3e-2 if bench.in_bfloat16 else 5e-3)


@pytest.mark.parametrize(("format", "tokens"), [("Q8_0", 1), ("F32", 3), ("Q8_0", 10)])
def test_a_matrix_for_each_group(bench, format, tokens):
    (stored, weights), (operand, x) = bench.tensor(format, 3 * 32, 64), bench.operand(tokens, 192)
    matrix, out = bench.ops.matrix(stored), bench.ops.operand("narrowed", tokens, 96)
    readout, readout_weights = bench.tensor("F32", 32, 96)

    bench.ops.run(lambda: bench.ops.linear_by_group(operand, matrix, 3, out))

    pairs = zip(np.split(x, 3, axis=1), np.split(weights, 3), strict=True)
    expected = np.hstack([reference.product(*each, bench.rounds(format, tokens)) for each in pairs])
    error = reference.relative_error(
        bench.product(out, tokens, readout), expected @ readout_weights.T
    )
    assert error < bench.tolerance(format, tokens)
