from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from engine.formats import FORMATS
from engine.layers.attention import Attention
from engine.layers.base import Linear, Norm
from engine.layers.latent_attention import LatentAttention
from engine.layers.sharding import Share
from engine.weights import StoredTensor

weights = st.lists(st.floats(0.01, 100), min_size=1, max_size=9).map(tuple)
seeded = settings(max_examples=100, derandomize=True, deadline=None)


def matrix(rows, columns, format="F32"):
    return StoredTensor("w", Path("w"), 0, (rows, columns), FORMATS[format])


@seeded
@given(weights, st.integers(0, 5000), st.integers(1, 300))
def test_cuts_cover_everything_once_and_in_proportion(weights, size, unit):
    cuts = [Share(weights, rank).cut(size, unit) for rank in range(len(weights))]
    assert [item for cut in cuts for item in cut] == list(range(size))
    for cut, weight in zip(cuts, weights, strict=True):
        assert cut.start % unit == 0 or cut.start == size
        assert abs(len(cut) - size * weight / sum(weights)) <= 2 * unit


@seeded
@given(
    weights,
    st.sampled_from([(32, 4, 128), (16, 8, 64), (64, 1, 64), (24, 8, 96), (16, 16, 80)]),
    st.sampled_from(["F16", "Q4_K"]),
)
def test_each_query_head_stays_with_its_kv_head(weights, shape, format):
    heads, kv_heads, size = shape
    query, kv = (Linear(matrix(count * size, 1)) for count in (heads, kv_heads))
    output = Linear(matrix(8, heads * size, format))
    whole = Attention(Norm(matrix(1, 1), 0), query, kv, kv, output, size, 1.0, False)

    pairs = []
    for rank in range(len(weights)):
        part = whole.shard(Share(weights, rank))
        assert part.output.weight.shape[1] == part.heads * size
        assert part.output.weight.shape[1] % FORMATS[format].block_weights == 0
        first, first_kv = (each.weight.offset // (4 * size) for each in (part.query, part.key))
        pairs += [
            (first + i, first_kv + i * part.kv_heads // part.heads) for i in range(part.heads)
        ]
    assert pairs == [(head, head // (heads // kv_heads)) for head in range(heads)]


@seeded
@given(weights, st.sampled_from([16, 64, 128]), st.sampled_from(["F16", "Q4_K"]))
def test_latent_attention_is_cut_between_heads(weights, heads, format):
    norm = Norm(matrix(1, 1), 0)
    query, keys, values = (
        matrix(heads * 192, 64),
        matrix(heads * 512, 128),
        matrix(heads * 128, 512),
    )
    output = matrix(64, heads * 128, format)
    whole = LatentAttention(
        norm, None, query, matrix(576, 64), norm, keys, values, output, 128, 1.0
    )

    first = 0
    for rank in range(len(weights)):
        part = whole.shard(Share(weights, rank))
        for name in ("query", "keys", "values"):
            piece, per_head = getattr(part, name), getattr(whole, name).nbytes // heads
            assert (piece.offset, piece.nbytes) == (first * per_head, part.heads * per_head)
        assert part.output.offset == FORMATS[format].size(first * 128)
        assert part.output.shape[1] == part.heads * 128
        assert part.output.shape[1] % FORMATS[format].block_weights == 0
        assert part.kv_bytes_per_token == (2 * 576 if part.heads else 0)
        first += part.heads
    assert first == heads
