"""Every kernel's launches at real models' shapes, to compile and to time."""

from dataclasses import dataclass, field, replace

import torch

from engine.formats import FORMATS, TRELLIS_FORMATS
from engine.kernels.cache_mode import CacheMode
from engine.kernels.gpu import (
    addition,
    attention,
    by_group,
    compressed_attention,
    dense,
    embedding,
    experts,
    latent_attention,
    peers,
    pooling,
    recurrent,
    rescaling,
    residuals,
    rounds,
    routers,
    routing,
    rows,
    sampling,
    selection,
)
from engine.kernels.gpu.decoders import lookup_table, row_type
from engine.kernels.gpu.latent_expansion import decode_latents_kernel
from engine.kernels.gpu.launch import Alias
from engine.kernels.gpu.memory import Workspace, round_up
from engine.kernels.gpu.mixtures import FixedLayer
from engine.kernels.gpu.trellis import dense as trellis
from engine.kernels.ops import (
    GEGLU,
    NO_DEFERRAL,
    PAGE_TOKENS,
    SWIGLU,
    Activation,
    Batch,
    CompressedHeads,
    DeltaHeads,
    ExpertVectors,
    Gating,
    Heads,
    IndexHeads,
    LatentHeads,
    Pooling,
    Routing,
    pages_for,
)
from engine.kernels.residual_ops import HyperMix, LayerStart, NgramWeights
from engine.weights import StoredTensor


@dataclass(frozen=True)
class Widths:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    dense_inner: int
    experts: int
    top_k: int
    expert_inner: int
    activation: Activation = SWIGLU
    vectors: tuple[str, ...] = ()  # of ExpertVectors


MODELS = {
    "qwen3-30b": Widths(2048, 32, 4, 128, 6144, 128, 8, 768),
    "qwen3-vl-32b": Widths(5120, 64, 8, 128, 25600, 128, 8, 768),  # with the 30B's experts
    "granite": Widths(1024, 16, 8, 64, 1536, 32, 8, 512),
    "r1": Widths(7168, 128, 1, 128, 2048, 256, 8, 2048),
    "gpt-oss": Widths(
        2880,
        64,
        8,
        64,
        2880,
        128,
        4,
        2880,
        Activation(1.702, limit=7, shift=1),
        ("gate_bias", "up_bias", "down_bias"),
    ),
    "gemma4": Widths(2816, 16, 8, 256, 2112, 128, 8, 704, GEGLU, ("scale",)),
    "widest": Widths(7168, 16, 2, 256, 18432, 384, 8, 2048),
}
POOL_BYTES = 1 << 30
_FORMATS = FORMATS | {format.name: format for format in TRELLIS_FORMATS.values()}


@dataclass
class Work:
    launches: list = field(default_factory=list)
    weight_bytes: int = 0
    operations: int = 0


class Catalogue:
    """On the "meta" device nothing is allocated. Each call reads another part of one pool."""

    def __init__(self, device, step_tokens=512):
        self.device = device
        self.workspace = Workspace(self, step_tokens)
        self._taken = 0
        self._pool = self.allocate((POOL_BYTES + 256,), "uint8")

    def allocate(self, shape, dtype):
        out = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        if self.device == "meta":
            return out
        # With two bits of the odd bytes cleared, floats are small and finite.
        if out.is_floating_point():
            return out.uniform_(-1, 1)
        if dtype != "uint8":
            return out.random_(0, 0x3C)
        out.random_(0, 256).view(-1)[1::2] &= 0xB7
        return out

    def _take(self, size):
        if self._taken + size > POOL_BYTES:
            self._taken = 0
        start, self._taken = self._taken, round_up(self._taken + size, 256)
        return self._pool[start : start + size]

    def _integers(self, values):
        return torch.as_tensor(values).to(self.device, torch.int32)

    def _matrix(self, name, outputs, inputs):
        format = _FORMATS[name]
        data = self._take(StoredTensor(name, None, 0, (outputs, inputs), format).nbytes)
        book = self.workspace.array(name, lookup_table(format).shape, "int32")
        return dense.Matrix(data, book, row_type(format, inputs), outputs)

    def linear(self, tuning, tokens, inputs, *parts, dtype="float32"):
        weights = [self._matrix(name, outputs, inputs) for name, outputs in parts]
        width = sum(outputs for _, outputs in parts)
        x, out = (
            self.workspace.operand("x", tokens, inputs),
            self.workspace.buffer("y", tokens, width, dtype),
        )
        started = trellis.linear(
            tuning, self.workspace, x, weights, out, None, 1.0, dtype == "float32"
        )
        return Work(started, sum(len(each.data) for each in weights), 2 * tokens * inputs * width)

    def _routing(self, w, tokens):
        chosen = torch.rand(tokens, w.experts).argsort()[:, : w.top_k].contiguous()
        return Routing(self._integers(chosen), self.workspace.buffer("shares", tokens, w.top_k))

    def qkv(self, tuning, w, tokens, format):
        kv = w.kv_heads * w.head_size
        values = "Q6_K" if format == "Q4_K" else format
        parts = (format, w.heads * w.head_size), (format, kv), (values, kv)
        return self.linear(tuning, tokens, w.hidden, *parts, dtype="narrow")

    def output(self, tuning, w, tokens, format):
        return self.linear(tuning, tokens, w.heads * w.head_size, (format, w.hidden))

    def head(self, tuning, w, tokens, format):
        return self.linear(tuning, tokens, w.hidden, (format, 49152))

    def router(self, tuning, w, tokens, format):
        """With the norm before it."""
        hidden, x = (
            self.workspace.buffer("y", tokens, w.hidden),
            self.workspace.operand("x", tokens, w.hidden),
        )
        matrix, gating = self._matrix(format, w.experts, w.hidden), Gating(True)
        bias = self.allocate((w.experts,), "float32") if "gate_bias" in w.vectors else None
        router = routers.Router(matrix, gating, routing.Gate.of(gating, w.experts, w.top_k), bias)
        product = routers.logits(
            tuning, x, [router], [self.workspace.buffer("logits", tokens, w.experts)]
        )
        started = [rows.rms_norm(hidden, hidden[0], 1e-6, x), product]
        routers.fuse_norms([started])
        return Work(started, len(matrix.data), 2 * tokens * w.hidden * w.experts)

    def gated(self, tuning, w, tokens, format):
        gate, up = (self._matrix(format, w.dense_inner, w.hidden) for _ in range(2))
        x = self.workspace.operand("x", tokens, w.hidden)
        out = self.workspace.operand("inner", tokens, w.dense_inner)
        operations = 4 * tokens * w.hidden * w.dense_inner
        arguments = x, gate, up, out, w.activation
        if gate.kind.trellis:
            started = trellis.gated(tuning, self.workspace, *arguments)
        else:
            started = dense.gated(tuning, *arguments)
        return Work(started, 2 * len(gate.data), operations)

    def down(self, tuning, w, tokens, format):
        return self.linear(tuning, tokens, w.dense_inner, (format, w.hidden))

    def experts(self, tuning, w, tokens, format):
        up = self._matrix(format, w.expert_inner, w.hidden)
        kinds = up.kind, up.kind, row_type(_FORMATS[format], w.expert_inner)
        each = len(up.data)
        count = min(w.experts, POOL_BYTES // (3 * each))
        layout = experts.SlotLayout(
            w.experts, w.top_k, w.hidden, w.expert_inner, each, 2 * each, 3 * each, w.activation
        )
        rows = self.allocate((w.experts, max(w.hidden, w.expert_inner)), "float32")
        vectors = ExpertVectors(**dict.fromkeys(w.vectors, rows))
        first = 1 if self.device == "meta" else self._take(count * 3 * each).data_ptr()
        table = (first + torch.arange(w.experts) % count * 3 * each).to(self.device)
        layer = FixedLayer(
            experts.ExpertType(layout, kinds, (up.codebook,) * 3, vectors),
            table,
            table.sign(),
            w.experts,
        )
        x = self.workspace.operand("x", tokens, w.hidden)
        out, pairs = self.workspace.buffer("y", tokens, w.hidden), tokens * w.top_k
        work = experts.Mixture(x, self._routing(w, tokens), 1.0, out, NO_DEFERRAL)
        started = layer.launches(tuning, self.workspace, work)
        return Work(
            started, min(pairs, w.experts) * 3 * each, 6 * pairs * w.hidden * w.expert_inner
        )

    def trellis(self, tuning, w, tokens, format):
        """Each of EXL3's kernels once, and both of its loops."""
        small, large = (self.experts(tuning, w, each, format).launches for each in (1, tokens))
        dense = self.output(tuning, w, tokens, "EXL3_4_MCG").launches
        return Work([*small[:3], small[-1], *dense[1:], large[-2]])

    def delta_rule(self, tuning, w, tokens, size):
        """At Qwen3-Next's shape, with the other ops of gated layers."""
        channels, width, buffer = 64 * size, 32 * size, self.workspace.buffer
        vectors = (self.allocate((n,), "float32") for n in (4 * channels, 32, 32, size))
        heads = DeltaHeads(16, 32, size, False, *vectors, 1e-6)
        states = self.allocate((2, 3 * channels + width * size), "float32")
        batch = self._passing(tokens)
        x = buffer("projected", tokens, channels + width + 64, "narrow")
        out, gates = self.workspace.operand("attended", tokens, width), buffer("y", tokens, 1)
        started = recurrent.delta_rule(self.workspace, x, heads, states, batch, out)
        started += rescaling.norm_parts(x, [heads.norm], 1e-6)
        return Work([*started, rescaling.sigmoid_gate(gates, out)])

    def column_decay(self, tuning, w, tokens, size):
        """Kimi's delta rule, at glm5_next's shape."""
        width, buffer = 64 * size, self.workspace.buffer
        vectors = (self.allocate((n,), "float32") for n in (12 * width, 64, width, size))
        heads = DeltaHeads(64, 64, size, False, *vectors, 1e-5, True, -5.0)
        states, batch = self.allocate((2, (9 + size) * width), "float32"), self._passing(tokens)
        x = buffer("projected", tokens, 3 * width + 64 + 2 * size, "narrow")
        apart = [buffer(name, tokens, width, "narrow") for name in ("gates", "times")]
        out = self.workspace.operand("attended", tokens, width)
        return Work(recurrent.delta_rule(self.workspace, x, heads, states, batch, out, apart))

    def streams(self, tuning, w, tokens, count):
        """Both kinds of connection, less their products, and n-gram embeddings."""
        started, buffer, operand = [], self.workspace.buffer, self.workspace.operand
        ops, width = residuals.GpuResiduals(self.workspace, None, started.append), count * w.hidden
        streams, result = buffer("streams", tokens, width), buffer("y", tokens, w.hidden)
        normed, vector = operand("all", tokens, width), self.allocate((4 * width,), "float32")
        low, logits = buffer("low", tokens, 324, "narrow"), buffer("l", tokens, count * (2 + count))
        gated, hyper = (
            LayerStart(operand("x", tokens, w.hidden), result, buffer("shares", tokens, shares))
            for shares in (count, count * (1 + count))
        )
        ops.norm_runs(streams, count, vector, 1e-6, normed)
        ops.take_columns(low, 0, operand("inner", tokens, 320), 1 / count)
        ops.blend(normed, buffer("gates", tokens, width, "narrow"), low, gated)
        ops.spread(result, gated.shares, streams)
        ops.norm_runs(streams, 1, None, 1e-6, normed)
        mix = HyperMix(count, 20, 1e-6, vector, vector, vector, 1e-6)
        ops.collapse(streams, logits, mix, hyper)
        ops.spread(result, hyper.shares, streams)
        ops.collapse(streams, None, mix, hyper._replace(shares=None, echo=True))
        projected = buffer("projected", tokens, width + w.hidden, "narrow")
        weights, states = (
            NgramWeights(*[vector] * 4, 3, 1e-6),
            self.allocate((18 * width,), "float32"),
        )
        ops.add_ngrams(projected, weights, states, self._passing(tokens), streams)
        return Work(started)

    def _passing(self, tokens):
        passes = self._integers([[0, tokens, 0, 1, 0, 0]])
        return replace(self._batch(tokens, tokens, 64), passes=passes)

    def _batch(self, tokens, length, rotated, group=0):
        """`length` counts the step's own tokens. With a `group`, each selects 2,048 of them."""
        chosen = (
            torch.randperm(max(length - tokens, 2048) // group)[: 2048 // group] if group else None
        )
        return Batch(
            self._integers(torch.arange(length - tokens, length)),
            self._integers([0] * tokens),
            self._integers(torch.arange(pages_for(length))[None]),
            self.workspace.buffer("rotation", tokens, rotated),
            [range(tokens)],
            [length],
            selected=self._integers(chosen.sort().values.repeat(tokens, 1)) if group else None,
        )

    def _kv(self, length, token_bytes):
        return self._take(pages_for(length) * PAGE_TOKENS * token_bytes).view(torch.float16)

    def attention(self, tuning, w, tokens, length, group=0, **variant):
        norm = self.workspace.array("norm", (w.head_size,), "float32")
        heads = Heads(w.heads, w.kv_heads, w.head_size, 0.1, False, norm, norm, 1e-6)
        heads = replace(heads, selected_group=group, **variant)
        width, kv = w.heads * w.head_size, self._kv(length, heads.token_bytes)
        qkv = self.workspace.buffer("qkv", tokens, heads.row_width, "narrow")
        out = self.workspace.operand("attended", tokens, width)
        batch = self._batch(tokens, length, w.head_size, group)
        started = attention.attend(tuning, self.workspace, qkv, heads, kv, batch, out)
        return Work(started, kv.nbytes, 4 * tokens * (length - tokens // 2) * width)

    def latent_attention(
        self, tuning, w, tokens, length, format="Q8_0", group=0, sizes=(128, 64, 128), **variant
    ):
        """`sizes` are a head's plain, rotated and value columns, by default DeepSeek's."""
        plain, rotated, value = sizes
        keys, values = (
            self._matrix(format, w.heads * 512, plain),
            self._matrix(format, w.heads * value, 512),
        )
        norm = self.workspace.array("norm", (512,), "float32")
        heads = LatentHeads(w.heads, *sizes, 512, 0.1, True, norm, 1e-6, keys, values)
        heads = replace(heads, selected_group=group, **variant)
        kv = self._kv(length, heads.token_bytes)
        queries = self.workspace.buffer("queries", tokens, w.heads * (plain + rotated), "narrow")
        latents = self.workspace.buffer("latents", tokens, 1536 + 512 + rotated, "narrow")
        out, batch = (
            self.workspace.operand("attended", tokens, w.heads * value),
            self._batch(tokens, length, rotated, group),
        )
        started = latent_attention.attend(
            tuning, self.workspace, queries, latents, heads, kv, batch, out
        )
        products = tokens * (length - tokens // 2) * sum(sizes) + length * 512 * (plain + value)
        return Work(started, kv.nbytes + len(keys.data) + len(values.data), 2 * w.heads * products)

    def wide_latents(self, tuning, w, tokens, sizes):
        """The two kernels that hold whole heads, in the format that needs most shared memory."""
        return Work(
            self.latent_attention(tuning, w, tokens, tokens, "BF16", 0, sizes).launches[1:3]
        )

    def windowed_attention(self, tuning, w, tokens, window):
        sinks = self.workspace.array("sinks", (w.heads,), "float32")
        return self.attention(tuning, w, tokens, 32768, window=window, sinks=sinks)

    def wide_attention(self, tuning, w, tokens, length):
        """With the heads of Gemma 4's global layers."""
        wide = replace(w, heads=16, kv_heads=2, head_size=512)
        return self.attention(tuning, wide, tokens, length, norms_values=True, keys_are_values=True)

    def quantised_attention(self, tuning, w, tokens, bits):
        op = self.latent_attention if w.kv_heads == 1 else self.attention
        return op(tuning, w, tokens, 32768, cache=CacheMode(*bits))

    def decoded_latents(self, tuning, w, tokens, bits):
        """The one kernel that only quantised KV has. Its versions of the rest compile slowly."""
        launches = self.quantised_attention(tuning, w, tokens, bits).launches
        return Work([next(each for each in launches if each.kernel is decode_latents_kernel)])

    def sparse_attention(self, tuning, w, tokens, length):
        return self.attention(tuning, w, tokens, length, group=4)

    def sparse_latent_attention(self, tuning, w, tokens, length):
        return self.latent_attention(tuning, w, tokens, length, group=1)

    def indexer(self, tuning, w, tokens, length, group=1):
        """With DeepSeek V3.2's heads. Groups of tokens are pooled by gates."""
        norm, gate_bias = (self.allocate((size,), "float32") for size in (128, 128 * group))
        gate_bias, states = (
            (gate_bias, self.allocate((2, 320 * group), "float32")) if group > 1 else (None, None)
        )
        keys = Pooling(128, group, norm, 1e-6, norm, gate_bias, turned=range(64))
        passes = self._integers([[0, tokens, 0, 1, 0, 0]])
        batch = replace(self._batch(tokens, length, 64, group), passes=passes)
        rows, pages = self.workspace.buffer("unpooled", tokens, 320), self._kv(length, 256 // group)
        queries = self.workspace.buffer("index_queries", tokens, 64 * 128, "narrow")
        heads = IndexHeads(64, keys, weighted=True)
        started = pooling.pool_keys(rows, keys, pages, states, batch)
        started += selection.select_keys(self.workspace, queries, rows, heads, pages, batch)
        return Work(started, pages.nbytes, 2 * tokens * (length - tokens // 2) // group * 64 * 128)

    def compressed_attention(self, tuning, w, tokens, length):
        """At DeepSeek V4's shape, with the first product after it and V4's routing."""
        norm, buffer = self.allocate((512,), "float32"), self.workspace.buffer
        keys = Pooling(512, 4, norm, 1e-6, turned=range(448, 512), interleaved=True)
        heads = CompressedHeads(64, 512, 128, 0.04, norm, 1e-6, norm, range(64), keys, True)
        passes = self._integers([[0, tokens, 0, 1, 0, 0]])
        batch = replace(self._batch(tokens, length, 64, 4), passes=passes)
        inputs = (
            buffer("queries", tokens, 64 * 512, "narrow"),
            buffer("rows", tokens, 1536, "narrow"),
        )
        kept = self.allocate((2, 127 * 256), "float32"), self._kv(length, keys.token_bytes)
        out, narrowed = (self.workspace.operand("attended", tokens, n) for n in (64 * 512, 8192))
        matrix = self._matrix("Q8_0", 8192, 4096)
        started = compressed_attention.attend(self.workspace, *inputs, heads, *kept, batch, out)
        started += by_group.linear_by_group(tuning, out, matrix, 8, narrowed)
        gating = Gating(True, sigmoid=True, root_softplus=True)
        started.append(
            routing.route(buffer("y", tokens, w.experts), gating, self._routing(w, tokens))
        )
        return Work(started, len(matrix.data), 2 * tokens * (64 * 640 * 1024 + 8192 * 4096))

    def pooled_indexer(self, tuning, w, tokens, length):
        return self.indexer(tuning, w, tokens, length, group=16)

    def rows(self, tuning, w, tokens, _):
        hidden, logits = (self.workspace.buffer("y", tokens, n) for n in (w.hidden, w.experts))
        bias = self.workspace.array("bias", (w.experts,), "float32")
        gating = Gating(True) if w.experts < 256 else Gating(True, True, bias, 8, 4, 2)
        taken, first = (
            self.workspace.buffer("taken", tokens, w.hidden),
            self._integers([0] * tokens),
        )
        return Work(
            [
                rows.rms_norm(
                    hidden, hidden[0], 1e-6, self.workspace.operand("x", tokens, w.hidden)
                ),
                routing.route(logits, gating, self._routing(w, tokens)),
                rows.take_rows(hidden, first, taken),
                rescaling.add_normed(hidden, hidden[0], 1e-6, 0.5, taken),
                rescaling.soft_cap(logits, 30.0),
                rows.clear(taken),
                addition.add(hidden, taken),
                rows.copy(hidden, taken, hidden.numel()),
            ]
        )

    def ends(self, tuning, w, tokens, format):
        """The embeddings of a large step, and a draw for one token."""
        table, array = self._matrix(format, tokens, w.hidden), self.workspace.array
        hidden, logits = self.workspace.buffer("y", tokens, w.hidden), (1, 151936)
        draws, drawn = array("draws", (1, 6), "float32"), array("drawn", (1,), "int32")
        unpack = embedding.unpack(table.data, table.kind, table.codebook, 1.0, hidden)
        draw = sampling.sample(self.workspace, array("logits", logits, "float32"), draws, drawn)
        return Work([unpack, *draw])

    def _link(self):
        """Kernels that take this can only be compiled: nobody is at the other end."""
        words = self.allocate((2,), "int64")
        return rounds.Link(Alias(4096, torch.uint8), words, words, Alias(4096, torch.int64))

    def all_reduce(self, tuning, w, tokens, ranks):
        box = rounds.Box(ranks, 1, 128, 128 * ranks, 16 << 20)
        ends = self.workspace, self._link(), box, Alias(4096, torch.int32)
        x = self.workspace.buffer("y", tokens, w.hidden)
        bare, _ = peers.reduction(tuning, *ends, x, None, 0.0)
        offer, add = peers.reduction(tuning, *ends, x, self._routing(w, tokens), 0.0)
        return Work([bare, offer, *add, rounds.wait(self._link(), box)])
