"""Every kernel's launches at real models' shapes, to compile and to time."""

from dataclasses import dataclass, field

import torch

from engine.formats import FORMATS, codebook
from engine.kernels.gpu import attention, dense, experts, mailbox, peers, rounds, routing, rows
from engine.kernels.gpu.decoders import row_type
from engine.kernels.gpu.launch import Alias, launch
from engine.kernels.gpu.memory import Workspace, round_up
from engine.kernels.gpu.workspace import Widths
from engine.kernels.ops import PAGE_TOKENS, Batch, Gating, Heads, Routing

MODELS = {
    "qwen3-30b": Widths(2048, 32, 4, 128, 6144, 128, 8, 768),
    "granite": Widths(1024, 16, 8, 64, 1536, 32, 8, 512),
    "widest": Widths(7168, 16, 2, 256, 18432, 384, 8, 2048),
}
POOL_BYTES = 1 << 30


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
        # Bytes below 0x3C are small, finite floats in every format.
        return out.uniform_(-1, 1) if out.is_floating_point() else out.random_(0, 0x3C)

    def _take(self, size):
        if self._taken + size > POOL_BYTES:
            self._taken = 0
        start, self._taken = self._taken, round_up(self._taken + size, 256)
        return self._pool[start : start + size]

    def _integers(self, values):
        return torch.as_tensor(values).to(self.device, torch.int32)

    def _matrix(self, name, outputs, inputs):
        format = FORMATS[name]
        data = self._take(format.size(outputs * inputs))
        book = self.workspace.array(name, (max(1, len(codebook(format))),), "int32")
        return dense.Matrix(data, book, row_type(format, inputs), outputs)

    def linear(self, tuning, tokens, inputs, *parts):
        weights = [self._matrix(name, outputs, inputs) for name, outputs in parts]
        width = sum(outputs for _, outputs in parts)
        x, out = (
            self.workspace.operand("x", tokens, inputs),
            self.workspace.buffer("y", tokens, width),
        )
        started = dense.linear(tuning, x, weights, out, None, 1.0, len(parts) == 1)
        return Work([started], sum(len(each.data) for each in weights), 2 * tokens * inputs * width)

    def _routing(self, w, tokens):
        chosen = torch.rand(tokens, w.experts).argsort()[:, : w.top_k].contiguous()
        return Routing(self._integers(chosen), self.workspace.buffer("shares", tokens, w.top_k))

    def qkv(self, tuning, w, tokens, format):
        kv = w.kv_heads * w.head_size
        values = "Q6_K" if format == "Q4_K" else format
        parts = (format, w.heads * w.head_size), (format, kv), (values, kv)
        return self.linear(tuning, tokens, w.hidden, *parts)

    def output(self, tuning, w, tokens, format):
        return self.linear(tuning, tokens, w.heads * w.head_size, (format, w.hidden))

    def head(self, tuning, w, tokens, format):
        return self.linear(tuning, tokens, w.hidden, (format, 49152))

    def router(self, tuning, w, tokens, format):
        return self.linear(tuning, tokens, w.hidden, (format, w.experts))

    def gated(self, tuning, w, tokens, format):
        gate, up = (self._matrix(format, w.dense_inner, w.hidden) for _ in range(2))
        x = self.workspace.operand("x", tokens, w.hidden)
        out = self.workspace.operand("inner", tokens, w.dense_inner)
        operations = 4 * tokens * w.hidden * w.dense_inner
        return Work([dense.gated(tuning, x, gate, up, out)], 2 * len(gate.data), operations)

    def experts(self, tuning, w, tokens, format):
        up = self._matrix(format, w.expert_inner, w.hidden)
        kinds = up.kind, up.kind, row_type(FORMATS[format], w.expert_inner)
        each = len(up.data)
        count = min(w.experts, POOL_BYTES // (3 * each))
        slots = experts.Slots(
            self._take(count * 3 * each).view(count, -1),
            self._integers(torch.arange(w.experts) % count),
            experts.SlotLayout(w.experts, w.top_k, each, 2 * each, 3 * each),
            kinds,
            (up.codebook,) * 3,
        )
        x = self.workspace.operand("x", tokens, w.hidden)
        out, pairs = self.workspace.buffer("y", tokens, w.hidden), tokens * w.top_k
        started = experts.mix(tuning, self.workspace, x, slots, self._routing(w, tokens), 1.0, out)
        return Work(
            started, min(pairs, w.experts) * 3 * each, 6 * pairs * w.hidden * w.expert_inner
        )

    def attention(self, tuning, w, tokens, length):
        """`length` counts the step's own tokens."""
        pages, width = -(-length // PAGE_TOKENS), w.heads * w.head_size
        kv = self._take(pages * PAGE_TOKENS * 4 * w.kv_heads * w.head_size)
        norm = self.workspace.array("norm", (w.head_size,), "float32")
        heads = Heads(w.heads, w.kv_heads, w.head_size, 0.1, False, norm, norm, 1e-6)
        batch = Batch(
            self._integers(torch.arange(length - tokens, length)),
            self._integers([0] * tokens),
            self._integers(torch.arange(pages)[None]),
            self.workspace.buffer("rotation", tokens, w.head_size),
            [range(tokens)],
        )
        qkv = self.workspace.buffer("qkv", tokens, width + 2 * w.kv_heads * w.head_size)
        out, halves = self.workspace.operand("attended", tokens, width), kv.view(torch.float16)
        started = attention.attend(tuning, self.workspace, qkv, heads, halves, batch, out)
        return Work(started, len(kv), 4 * tokens * (length - tokens // 2) * width)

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
                rows.clear(taken),
                rows.copy(hidden, taken, hidden.numel()),
            ]
        )

    def _link(self):
        """Kernels that take this can only be compiled: nobody is at the other end."""
        words = self.allocate((2,), "int64")
        return rounds.Link(Alias(4096, torch.uint8), words, words, Alias(4096, torch.int64))

    def mailbox(self, tuning, w, tokens, _):
        link, box = self._link(), rounds.Box(2, 0, 128, 256, 1 << 20)
        layout = mailbox.Request(w.hidden, w.top_k, 128, 256, 512)
        x, routing = self.workspace.buffer("y", tokens, w.hidden), self._routing(w, tokens)
        request = x, routing.experts, routing.weights, routing.experts, 0, 0
        return Work(
            [
                launch(mailbox.post_kernel, (tokens,), link, *request, BOX=box, REQUEST=layout),
                rounds.wait(link, box),
                launch(mailbox.add_reply_kernel, (tokens,), link, x, 1.0, BOX=box, HIDDEN=w.hidden),
            ]
        )

    def all_reduce(self, tuning, w, tokens, ranks):
        box = rounds.Box(ranks, 1, 128, 128 * ranks, 16 << 20)
        ends = self.workspace, self._link(), box, Alias(4096, torch.int32)
        x = self.workspace.buffer("y", tokens, w.hidden)
        bare, _ = peers.reduction(tuning, *ends, x, None, 0.0)
        offer, add = peers.reduction(tuning, *ends, x, self._routing(w, tokens), 0.0)
        return Work([bare, offer, *add])
