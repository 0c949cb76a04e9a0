"""Models and machines that exist only as descriptions."""

from dataclasses import replace
from pathlib import Path

from engine.formats import FORMATS
from engine.kernels.ops import ExpertWeights, Gating
from engine.layers.attention import Attention
from engine.layers.base import Linear, Norm
from engine.layers.connections import GatedStreams
from engine.layers.decoder import Block, Decoder, Head, Rotary
from engine.layers.delta_net import DeltaNet
from engine.layers.feed_forward import GatedMlp, MixtureOfExperts
from engine.layers.ngrams import NgramEmbedding, NgramHash
from engine.layers.predictor import Predictor
from engine.placement.machine import (
    Card,
    CardSpeed,
    Cpu,
    Driver,
    Gpus,
    Machine,
    Memory,
    Processor,
    Software,
)
from engine.placement.sizes import GIB
from engine.weights import StoredTensor

WORKING_SOFTWARE = Software("2.11.0+cu128", (12, 8), "3.6.0.post26")
WEIGHTS = Path("weights.gguf")  # every tensor starts at its first byte
DRIVER = Driver("581.57", (13, 0))
# GiB, compute capability, cores and GB/s.
GEFORCES = {
    "3050": (6, (8, 6), 2304, 168),
    "3060": (12, (8, 6), 3584, 360),
    "3090": (24, (8, 6), 10496, 936),
    "4090": (24, (8, 9), 16384, 1008),
    "5070 Ti": (16, (12, 0), 8960, 896),
}


def tensor(*shape, format="Q4_K"):
    return StoredTensor("weight", WEIGHTS, 0, shape, FORMATS[format])


def model(
    blocks=48,
    hidden=2048,
    experts=128,
    inner=768,
    kv_heads=4,
    limit=262144,
    dense_first=0,
    vocabulary=151936,
):
    """The defaults are Qwen3-30B-A3B's shapes. As in Q4_K_M, some layers have larger experts."""
    norm = Norm(tensor(hidden, format="F32"), 1e-6)
    attention = Attention(
        norm,
        Linear(tensor(4096, hidden)),
        Linear(tensor(kv_heads * 128, hidden)),
        Linear(tensor(kv_heads * 128, hidden)),
        Linear(tensor(hidden, 4096)),
        head_size=128,
        scale=1.0,
        interleaved_rotation=False,
    )

    def feed_forward(index):
        up, down = tensor(inner, hidden), tensor(hidden, inner, format=("Q4_K", "Q6_K")[index % 2])
        if not experts or index < dense_first:
            return GatedMlp(norm, up, up, down)
        weights = ExpertWeights((up,) * experts, (up,) * experts, (down,) * experts)
        router = tensor(experts, hidden, format="F32")
        return MixtureOfExperts(norm, router, weights, min(8, experts), Gating(True))

    return Decoder(
        tensor(vocabulary, hidden),
        Rotary((1.0,) * 64),
        tuple(Block(attention, feed_forward(index)) for index in range(blocks)),
        Head(norm, tensor(vocabulary, hidden, format="Q6_K")),
        limit,
    )


def hybrid(blocks=48, experts=512, **options):
    """Qwen3-Next's shapes."""
    plain = model(blocks, experts=experts, inner=512, **options)
    full, mixture = plain.blocks[0].attention, plain.blocks[0].feed_forward
    narrow, wide, few = (tensor(rows, 2048) for rows in (2048, 4096, 32))
    taps = tuple(tensor(rows, 4, format="F32") for rows in (2048, 2048, 4096))
    rates, norm = tensor(32, 1, format="F32"), Norm(tensor(128, format="F32"), 1e-6)
    inputs = (narrow, narrow), (wide, wide, few, few)
    delta = DeltaNet(full.norm, *inputs, taps, rates, rates, norm, tensor(2048, 4096), tiled=True)
    up, down = mixture.experts.up[0], mixture.experts.down[0]
    shared = GatedMlp(full.norm, up, up, down, output_gate=tensor(1, 2048, format="F32"))
    mixture = replace(mixture, top_k=min(10, experts), shared=shared)
    layers = delta, delta, delta, replace(full, head_size=256, gate=wide)
    return replace(plain, blocks=tuple(Block(layers[i % 4], mixture) for i in range(blocks)))


def streamed(blocks=48, experts=512, **options):
    """The same with qwen4_exp's streams and n-grams."""
    plain, norm = hybrid(blocks, experts, **options), Norm(tensor(8192, format="F32"), 1e-6)
    up, inject = tensor(8192, 320, format="Q8_0"), tensor(4, 8192, format="Q8_0")
    last = GatedStreams(4, tensor(320, 8192, format="Q8_0"), up)
    connections = (replace(last, inject=inject),) * 2
    blocks = [
        Block(replace(b.attention, norm=norm), replace(b.feed_forward, norm=norm), connections)
        for b in plain.blocks
    ]
    hash, table = NgramHash((1, 3, 5), (0,) * 16, (9,) * 16, 0), tensor(9, 128, format="Q8_0")
    matrices, taps = (
        (tensor(8192, 2048, format="Q2_K"), tensor(2048, 2048)),
        tensor(8192, 4, format="F32"),
    )
    ngrams = NgramEmbedding(hash, (table,), 1.0, *matrices, (norm,) * 3, taps)
    blocks[1] = replace(blocks[1], ngrams=ngrams)
    head = replace(plain.head, norm=norm, connection=last)
    return replace(plain, blocks=tuple(blocks), head=head, streams=4)


def with_head(decoder):
    """A prediction head like its last block, which takes all its streams."""
    size, ending = decoder.hidden_size, decoder.head
    norm, joining = Norm(tensor(size, format="F32"), 1e-6), tensor(size, size)
    head = Predictor(norm, joining, norm, joining, ending.norm, decoder.streams, ending.connection)
    return replace(decoder, blocks=(*decoder.blocks, replace(decoder.blocks[-1], predictor=head)))


def cpu(p_cores=8, e_cores=0, smt=2, nodes=1, quota=None):
    """Numbered as on Intel desktops: the P cores' siblings are adjacent, and E cores follow."""
    fast = [
        Processor(i, i // smt, int(e_cores > 0), i // smt * nodes // p_cores)
        for i in range(p_cores * smt)
    ]
    slow = [Processor(len(fast) + i, p_cores + i) for i in range(e_cores)]
    return Cpu((*fast, *slow), quota)


def card(gib=24, name="RTX 4090", capability=(8, 9), cores=16384, free=None, desktop=False):
    free_bytes = int((gib if free is None else free) * GIB)
    return Card(f"GPU-{name}-{gib}", name, capability, int(gib * GIB), free_bytes, cores, desktop)


def geforce(name, number=0, hand_off=10e-6, **changes):
    """Its speed is 85% of the data sheet's VRAM bandwidth."""
    gib, capability, cores, bandwidth = GEFORCES[name]
    speed = CardSpeed(0.85e9 * bandwidth, hand_off, max(hand_off, 50e-6))
    described = card(gib, f"RTX {name}", capability, cores, **changes)
    return replace(described, uuid=f"GPU-{name}-{number}", speed=speed)


def machine(*cards, ram=64, commit=None, software=WORKING_SOFTWARE, driver=DRIVER, hidden=0):
    """A commit limit makes it a Windows machine."""
    commit_bytes = None if commit is None else int(commit * GIB)
    return Machine(
        cpu(),
        Memory(int(ram * GIB), int(ram * GIB), commit_bytes, commit_bytes),
        Gpus(driver if cards or hidden else None, None, cards, hidden),
        software,
        windows=commit is not None,
    )
