"""The op interface: all that layers know of a processor.

Ops write into outputs that the caller names, and take effect only inside `run` or `record`.
Before a product with quantised weights, activations may be rounded to int8 in groups of 32:
x * (127 / max|x|) to the nearest even integer, with a scale of max|x| / 127. Products with float
weights take them as floats. Past SMALL_STEP tokens, both sides may be 16-bit floats instead.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from engine.kernels.cache_mode import UNQUANTISED, CacheMode
from engine.kernels.residual_ops import ResidualOps
from engine.weights import StoredTensor

PAGE_TOKENS = 64
# Steps of at most this many tokens may be recorded.
SMALL_STEP = 8
# Of DeltaHeads.
LEAST_DECAY = -5.0

# An array in the processor's memory, which supports `shape`, `reshape` and slicing.
Buffer: TypeAlias = Any
# The next four are opaque, and belong to the back end that made them.
Operand: TypeAlias = Any  # rows of activations, ready for a matrix product
Matrix: TypeAlias = Any
ExpertBank: TypeAlias = Any
KvPages: TypeAlias = Any


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Batch:
    """A ragged step. A sequence's tokens are adjacent and in order."""

    # int32 [tokens]: a token's index in its sequence. It attends to indices up to that one.
    index: Buffer
    # int32 [tokens]: a token's row in `page_table`.
    sequence: Buffer
    # int32 [sequences, pages]
    page_table: Buffer
    # float32 [tokens, rotated]: a cosine for each rotated pair, then a sine for each.
    rotation: Buffer
    # Each sequence's rows, and its length after the step. A recorded step must not depend on these.
    spans: Sequence[range]
    lengths: Sequence[int] = ()
    # int32 [sequences, 6]: a StatePass for each, then zeros. Only for recurrent layers.
    passes: Buffer = None
    # int32 [tokens, kept]: the groups of keys that the last `select_keys` chose, in their order.
    # A token that sees no more than `kept` whole groups takes them all, and its row is unused.
    selected: Buffer = None


class StatePass(NamedTuple):
    """Where a sequence's rows take their recurrent state from, and where they leave it.

    No slot is both read and written, so a step can be run again or thrown away.
    """

    first: int
    stop: int
    source: int  # -1 at the start of a sequence
    target: int
    # If this row is past the first, the state before it is left in `spare` too.
    cut: int
    spare: int


@dataclass(frozen=True)
class Heads:
    """How attention treats a row of [queries | keys | values]."""

    queries: int
    kv: int
    size: int  # a multiple of 16, at most 512
    scale: float
    # Rotated pairs are (2i, 2i + 1) if true, else (i, i + rotated / 2).
    interleaved: bool
    # float32 [size] weights of an RMS norm on each head, before rotation. Both or neither.
    query_norm: Buffer | None = None
    key_norm: Buffer | None = None
    eps: float = 0.0
    # Unless this is 0, a token sees only so many indices, its own included. Pages that lie wholly
    # before the windows of a step are not read, nor are their entries in the page table.
    window: int = 0
    # float32 [queries]: a score that joins each head's softmax, unscaled, with a value of zero.
    sinks: Buffer | None = None
    norms_values: bool = False  # with an RMS norm that has no weights
    # The row is then [queries | keys], and values are the keys before their norm and rotation.
    keys_are_values: bool = False
    rotary: range | None = None  # its columns of Batch.rotation, if not all of them
    # Unless this is 0, a token attends only to the groups of so many tokens that Batch.selected
    # names, and to its unfinished group. It divides PAGE_TOKENS, and goes with no window.
    selected_group: int = 0
    cache: CacheMode = UNQUANTISED

    @property
    def token_bytes(self) -> int:
        return self.kv * self.cache.head_bytes(self.size, self.selected_group)

    @property
    def row_width(self) -> int:
        return (self.queries + (1 if self.keys_are_values else 2) * self.kv) * self.size


@dataclass(frozen=True)
class LatentHeads:
    """Attention in which all heads share one cached row a token: [latent | rotated key].

    A head's query is [plain | rotated]. Its key is [latent @ keys[head] | rotated key], and its
    value is values[head] @ latent. Sizes are multiples of 32, and `rotated` of 16 or 0.
    """

    queries: int
    plain: int
    rotated: int
    value: int
    latent: int
    scale: float
    interleaved: bool  # as in Heads
    latent_norm: Buffer  # float32 [latent] weights of an RMS norm
    eps: float
    keys: Matrix  # [queries * latent, plain]
    values: Matrix  # [queries * value, latent]
    selected_group: int = 0  # as in Heads
    cache: CacheMode = UNQUANTISED

    @property
    def token_bytes(self) -> int:
        return self.cache.latent_bytes(self.latent, self.rotated)


@dataclass(frozen=True)
class Pooling:
    """How each group of adjacent tokens becomes one key. A token's row starts [values | gates].

    With a `gate_bias`, each column's mean is weighted by the softmax of gate + bias. Without, rows
    have no gates. With a `norm_bias`, each token's values pass a layer norm first. Without, the
    mean passes an RMS norm. The key is rotated as the group's first token is.
    """

    size: int  # a multiple of 32, at most 512
    group: int
    norm: Buffer  # float32 [size]
    eps: float
    norm_bias: Buffer | None = None
    gate_bias: Buffer | None = None  # float32, a token's gates for each place in a group
    # If true, values and gates have two halves: one for the next group's key, one for their own.
    overlaps: bool = False
    turned: range = range(0)  # the columns that are rotated: none, or as many as `rotary` has
    # These two are as in Heads.
    interleaved: bool = False
    rotary: range | None = None

    @property
    def page_keys(self) -> int:
        """A key lies in the page of its group's last token."""
        return -(-PAGE_TOKENS // self.group)

    @property
    def token_bytes(self) -> int:
        return 2 * self.page_keys * self.size // PAGE_TOKENS


@dataclass(frozen=True)
class IndexHeads:
    """A key's score is the sum over heads of weight * max(0, query @ key)."""

    queries: int  # at most 128, each rotated as the keys are
    keys: Pooling  # of a size up to 256
    weighted: bool  # or else all weights are 1
    query_norm: Buffer | None = None  # as in Heads, with the keys' eps


@dataclass(frozen=True)
class CompressedHeads:
    """Attention in which all heads share one row a token, which is both its key and its value.

    A token attends to the rows of its window, and to the pooled key of each whole group. Queries
    pass an RMS norm with no weights. They and the rows have their last columns rotated in adjacent
    pairs, and each head's result is rotated back.
    """

    queries: int
    size: int  # a multiple of 32, at most 512
    window: int  # at least 2
    scale: float
    row_norm: Buffer  # float32 [size]
    eps: float
    # These two are as in Heads.
    sinks: Buffer
    rotary: range
    keys: Pooling | None  # of the same size, and rotated alike
    selects: bool  # only the keys that Batch.selected names


@dataclass(frozen=True)
class DeltaHeads:
    """How the gated delta rule treats a row of [queries | keys | values | gates | writes | times].

    The first three pass a causal convolution and SiLU, and queries and keys are scaled to length 1.
    A value head's state S decays by exp(rate * softplus(time + bias)), then gains
    sigmoid(write) * outer(value - S @ key, key).
    The head gives norm(S @ query / sqrt(size)) * silu(gate).
    """

    keys: int
    values: int
    size: int  # 32, 64 or 128
    # Value head i uses key head i % keys if true, else i // (values // keys).
    tiled: bool
    convolution: Buffer  # float32 [taps * channels], the oldest tap first; at most 8 taps
    decay_rates: Buffer  # float32 [values], below 0
    decay_bias: Buffer  # float32, for each time
    norm: Buffer  # float32 [size] weights of an RMS norm
    eps: float
    sigmoid_gates: bool = False  # in place of their SiLU
    # From LEAST_DECAY up to 0. Below 0, a head has a time for each key column, and that column of S
    # decays by exp(least_decay * sigmoid(-rate * (time + bias))).
    least_decay: float = 0.0


@dataclass(frozen=True)
class Gating:
    """How a row of router logits chooses experts.

    Scores are its softmax, or else each logit's sigmoid. Experts are ranked by score + bias, and
    weighted by score alone.
    """

    normalise: bool  # makes the chosen weights sum to 1
    sigmoid: bool = False
    bias: Buffer | None = None  # float32 [experts]
    # Experts form equal runs, and only the best `kept_groups` of those can be chosen from.
    # A group ranks by the sum of its best `group_leaders` experts, which is 1 or 2.
    groups: int = 1
    kept_groups: int = 1
    group_leaders: int = 1
    root_softplus: bool = False  # with `sigmoid`: sqrt(log(1 + exp(logit))) takes its place


@dataclass(frozen=True)
class Deferral:
    """Experts whose outputs join one layer later, so that the CPU works during attention."""

    choices: int = 0  # each token's last ones are left for the next `mix_experts` to add
    collects: bool = False  # whether the `mix_experts` before this one left any


NO_DEFERRAL = Deferral()


@dataclass(frozen=True)
class Routing:
    experts: Buffer  # int32 [tokens, top_k], best first; of equals, the lower id first
    weights: Buffer  # float32 [tokens, top_k]


@dataclass(frozen=True)
class Activation:
    """How a gate's and an up product join: g * sigmoid(gain * g + cubic * g**3) * (u + shift).

    g is the gate's, cut off above at `limit`, and u is the other, cut off on both sides.
    """

    gain: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0

    @property
    def clamps(self) -> bool:
        return self.limit < math.inf


SWIGLU = Activation()
# GELU in its form with tanh, which is a sigmoid at another scale.
GEGLU = Activation(gain=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class ExpertVectors(NamedTuple):
    """Each has a row for each expert, or is None: as StoredTensors, or loaded as float32.

    They are small, and so stay on the device for all experts.
    """

    gate_bias: Any = None  # with `up_bias`
    up_bias: Any = None
    down_bias: Any = None
    scale: Any = None  # of the expert's output

    def map(self, function: Callable[[Any], Any]) -> "ExpertVectors":
        return ExpertVectors(*(None if each is None else function(each) for each in self))


NO_VECTORS = ExpertVectors()


@dataclass(frozen=True)
class ExpertWeights:
    """One matrix for each expert. Within a tuple, all have one shape and format."""

    gate: tuple[StoredTensor, ...]
    up: tuple[StoredTensor, ...]
    down: tuple[StoredTensor, ...]
    activation: Activation = SWIGLU
    vectors: ExpertVectors = NO_VECTORS

    @property
    def count(self) -> int:
        return len(self.gate)

    @property
    def bytes_each(self) -> int:
        return self.gate[0].nbytes + self.up[0].nbytes + self.down[0].nbytes


@dataclass(frozen=True)
class ExpertShare:
    """The experts that a back end answers for. Other ranks run the rest."""

    held: range
    # A GPU leaves these in RAM, and caches them in at least `slots` slots.
    on_host: range = range(0)
    slots: int = 0
    pinned: int = 0  # how many of them are copied to RAM that the GPU can read
    borrows: bool = False  # whether idle KV pages and working memory give more slots

    @staticmethod
    def first(held: int, count: int) -> "ExpertShare":
        return ExpertShare(range(min(held, count)), range(held, count))


class ExpertCounts(NamedTuple):
    """What an expert cache has done in all small steps."""

    uses: int = 0
    hits: int = 0
    # Bytes of experts that crossed the link when needed, or earlier; and that the CPU ran.
    fetched: int = 0
    foreseen: int = 0
    computed: int = 0
    # From routing to the experts' sum. Of that, fetching; and waiting for the CPU afterwards.
    seconds: float = 0.0
    link_seconds: float = 0.0
    wait_seconds: float = 0.0
    cpu_seconds: float = 0.0


class Draw(NamedTuple):
    """How to choose one token from a row of logits. Tokens that tie are kept or dropped together.

    A token weighs exp((logit - best) * coldness). The filters apply in the order of these fields.
    """

    coldness: float  # infinity takes the first of the best tokens
    depth: float  # how far below the best a logit may lie
    top_k: int  # or 0
    top_p: float
    min_p: float
    # The token is the one at which the running sum of weights passes this share of their total.
    fraction: float = 0.0


# In place of a token, if the best logit is not finite or any is NaN.
NOT_FINITE = -1


class Ops(Protocol):
    """Matrices are [outputs, inputs], with inputs a multiple of 32. Buffers are contiguous."""

    residuals: ResidualOps

    # Loading

    def vector(self, *stored: StoredTensor) -> Buffer:
        """Load one or more vectors, end to end, as float32."""

    def matrix(self, stored: StoredTensor) -> Matrix: ...

    def expert_bank(self, weights: ExpertWeights, top_k: int, share: ExpertShare) -> ExpertBank: ...

    def router(
        self, stored: StoredTensor, gating: Gating, bank: ExpertBank, bias: Buffer | None = None
    ) -> Callable[[Operand, Routing], None]:
        """Return the op that routes to the bank. Its result may come only with `mix_experts`.

        `bias` is added to the logits. The op's input need not be the experts'.
        """

    def kv_pages(self, pages: int, heads: Heads | LatentHeads | Pooling) -> KvPages:
        """Room for the keys and values of `pages` times PAGE_TOKENS tokens.

        It is a Buffer with a row for each page, so that pages can be copied out and back.
        """

    # Working memory. Within a step, a name and size give the same memory at every call.

    def layer(self, tokens: int) -> AbstractContextManager[None]:
        """Working memory that is first named inside lasts only until the end."""

    def buffer(self, name: str, tokens: int, width: int, dtype: str = "float32") -> Buffer:
        """A "narrow" one may be float16: `linear` writes it, and attention or a norm reads it."""

    def operand(self, name: str, tokens: int, width: int) -> Operand: ...

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        """A new zeroed buffer."""

    def host_array(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """New zeroed RAM. `upload` and `download` take any contiguous slice of it."""

    # Ops

    def upload(self, source: np.ndarray, out: Buffer) -> None: ...

    def download(self, source: Buffer, out: np.ndarray) -> None: ...

    def add_rows(self, source: np.ndarray, out: Buffer) -> None:
        """out += source, for float32 rows of a host array."""

    def take_rows(self, x: Buffer, rows: Buffer, out: Buffer) -> None:
        """out[i] = x[rows[i]], for float32 `x` and int32 `rows`."""

    def rms_norm(self, x: Buffer, weight: Buffer, eps: float, out: Operand) -> None:
        """Norm as many of each row's first columns as `weight` has."""

    def norm_parts(self, x: Buffer, weights: Sequence[Buffer], eps: float) -> None:
        """RMS-norm adjacent runs of each row in place, from its start, a run for each vector."""

    def add_normed(self, x: Buffer, weight: Buffer, eps: float, scale: float, out: Buffer) -> None:
        """out = scale * (out + the RMS norm of float32 `x`), which may be overwritten"""

    def soft_cap(self, x: Buffer, cap: float) -> None:
        """x = cap * tanh(x / cap)"""

    def linear(
        self,
        x: Operand,
        weights: Sequence[Matrix],
        out: Buffer,
        *,
        bias: Buffer | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        """Write or add scale * (x @ W.T + bias), where W is `weights` stacked by rows."""

    def linear_by_group(self, x: Operand, weights: Matrix, groups: int, out: Operand) -> None:
        """Each equal run of inputs has its own equal run of the matrix's rows, a multiple of 32."""

    def gated(
        self, x: Operand, gate: Matrix, up: Matrix, out: Operand, activation: Activation = SWIGLU
    ) -> None:
        """out = activation(x @ gate.T, x @ up.T)"""

    def attention(self, qkv: Buffer, heads: Heads, kv: KvPages, batch: Batch, out: Operand) -> None:
        """Norm and rotate queries and keys, store keys and values, and attend causally.

        `qkv` may be overwritten.
        """

    def latent_attention(
        self,
        queries: Buffer,
        latents: Buffer,
        heads: LatentHeads,
        kv: KvPages,
        batch: Batch,
        out: Operand,
    ) -> None:
        """Norm latents, rotate queries and keys, store the tokens' rows, and attend causally.

        A token's row is the last columns of `latents`. Both inputs may be overwritten. Short spans
        absorb `heads.keys` into their queries, and long ones expand the cache into heads.
        """

    def pool_keys(
        self, projected: Buffer, pooling: Pooling, pages: KvPages, states: Buffer, batch: Batch
    ) -> None:
        """Store the keys of the groups that the step completes. `projected` is float32.

        `states` is None for groups of one. Else it is float32, and a slot has [values | gates |
        rotation] for one token fewer than a key is made of.
        """

    def select_keys(
        self, queries: Buffer, weights: Buffer, heads: IndexHeads, pages: KvPages, batch: Batch
    ) -> None:
        """Fill `batch.selected` with each token's best keys; of equals, the earliest.

        The heads' weights are the last columns of `weights`. `queries` may be overwritten.
        """

    def compressed_attention(
        self,
        queries: Buffer,
        rows: Buffer,
        heads: CompressedHeads,
        window: Buffer,
        pages: KvPages | None,
        batch: Batch,
        out: Operand,
    ) -> None:
        """A token's row is the last columns of `rows`. Both inputs may be overwritten.

        `window` is float32, with room in each slot for window - 1 rows of float16. `pages` must
        hold the step's own keys already.
        """

    def delta_rule(
        self,
        projected: Buffer,
        heads: DeltaHeads,
        states: Buffer,
        batch: Batch,
        out: Operand,
        apart: Sequence[Buffer] = (),
    ) -> None:
        """`states` is float32 [slots, (taps - 1) * channels + values * size * size].

        With a decay by column, gates and times come `apart`, and a row may end in anything.
        """

    def sigmoid_gate(self, gates: Buffer, x: Operand) -> None:
        """x *= sigmoid(gates), which is as wide as `x` or has one column."""

    def route(self, logits: Buffer, gating: Gating, out: Routing) -> None: ...

    def mix_experts(
        self,
        x: Operand,
        bank: ExpertBank,
        routing: Routing,
        scale: float,
        out: Buffer,
        *,
        meanwhile: Callable[[], None] | None = None,
        deferral: Deferral = NO_DEFERRAL,
    ) -> None:
        """out += scale * the weighted sum of down(gated(x)), over the bank's routed experts

        The ops that `meanwhile` calls run while experts are awaited, and may add to `out` too.
        """

    def clear(self, out: Buffer) -> None: ...

    def all_reduce(self, x: Buffer, routing: Routing | None) -> None:
        """Replace `x` by its sum over the ranks of the back end's Exchange, the same bits on each.

        The step fails if their routings differ. All ranks run the same all-reduces in a step, and
        call `run`, `record` and what it returned in the same order.
        """

    # Running. A step is a function that calls ops, and running it twice does no harm.

    def claim_kv(self, pages: int) -> None:
        """Until the next call, only this many leading pages hold anything or are written."""

    def expert_counts(self) -> ExpertCounts | None:
        """None with no expert cache."""

    def run(self, step: Callable[[], None]) -> None:
        """Return when the step's downloads have arrived."""

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Return what does the same as `run(step)`, without calling `step` again.

        Recording may run the step, on all ranks or on none.
        """


class Replay(Protocol):
    """A recorded step. To call it is to start and finish it."""

    def __call__(self) -> None: ...

    def start(self) -> None:
        """Return once it needs nothing more of this thread. Its inputs must stay as they are."""

    def finish(self) -> None: ...


class DeviceOps(Ops, Protocol):
    """A back end with memory of its own, which works while the host does something else."""

    def row_decoder(
        self, stored: StoredTensor, scale: float
    ) -> Callable[[np.ndarray, Buffer], None]:
        """Return the op that uploads some of its rows, as they are stored, and scales them."""

    def sample(self, logits: Buffer, draws: Buffer, out: Buffer) -> None:
        """A token for each row of a small step, by a Draw in float32. `out` is int32."""

    def record(self, step: Callable[[], None]) -> Replay: ...
