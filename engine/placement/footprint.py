"""The bytes that a plan takes on each side."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from engine.kernels.gpu.workspace import CPU_ROW_BYTES
from engine.kernels.ops import PAGE_TOKENS
from engine.layers.decoder import Block, Decoder
from engine.placement.machine import Card
from engine.placement.plan import Plan, drafter_plan
from engine.placement.sizes import GIB, MIB
from engine.placement.team import Team
from engine.placement.windows import parked_bytes, spared_vram
from engine.placement.working_memory import working_memory
from engine.weights import StoredTensor

# Estimates of the worker's own RAM: Python and numpy, and with a GPU also torch and Triton.
CPU_WORKER_BYTES = 128 * MIB
GPU_WORKER_BYTES = 3 * GIB // 2
# VRAM that the driver takes for a block's recorded steps.
GRAPH_BYTES = 9 * MIB // 4
# The card's page tables take 8 bytes of VRAM for every 4 KiB of pinned RAM.
PINNED_PER_TABLE_BYTE = 512
STAGING_BYTES = 80 * MIB


@dataclass(frozen=True)
class Footprint:
    dense: int = 0
    kv: int = 0
    experts: int = 0
    workspace: int = 0
    overhead: int = 0  # the CUDA context, or the worker process
    private: int = 0  # the part of `dense` that is always copied out of its file
    converted: int = 0  # the same part of `experts`

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def scratch(self) -> int:
        """What no file backs."""
        return self.private + self.converted + self.kv + self.workspace + self.overhead

    @property
    def essential(self) -> int:
        """What every token touches, so that paging it would be too slow to use."""
        return self.dense + self.kv + self.workspace + self.overhead

    @property
    def total(self) -> int:
        return self.essential + self.experts


def cuda_context_bytes(card: Card, blocks: int) -> int:
    """An estimate of the VRAM that the driver takes for a process, its kernels and its graphs.

    Most of a bare context is stack space for every thread that the card can hold, so it grows
    with the card. An H100 with 16,896 cores took 526 MiB bare, 694 with a model of 48 blocks
    loaded, and 796 with every small step recorded.
    """
    h100_cores = 16896
    bare = 200 * MIB + 320 * MIB * (card.cuda_cores or h100_cores) // h100_cores
    kernels = 190 * MIB
    return bare + kernels + blocks * GRAPH_BYTES


def vram_footprint(part: Decoder, plan: Plan, card: Card, summing: int) -> Footprint:
    """`summing` is the number of ranks that add up their results."""
    assert plan.gpu is not None
    blocks = part.blocks[plan.gpu.first_block :]
    pinnable = all_expert_bytes(blocks) // summing if plan.gpu.caches else 0
    return Footprint(
        dense=loaded_bytes([*_tensors(blocks), *part.head.dense_tensors()]),
        kv=kv_bytes(blocks, plan) - spared_vram(blocks, plan),
        experts=_expert_bytes(part.blocks, plan.gpu.resident_experts),
        workspace=sum(working_memory(part, blocks, plan, summing, plan.gpu.caches)),
        overhead=cuda_context_bytes(card, len(blocks)) + pinnable // PINNED_PER_TABLE_BYTE,
    )


def worker_footprint(part: Decoder, on_cpu: Sequence[Block], plan: Plan) -> Footprint:
    """A rank's RAM, less the experts. A token reads its one row of the embedding from the file."""
    tensors = [*_tensors(on_cpu), *(() if plan.gpu else part.head.dense_tensors())]
    on_card = part.blocks[plan.gpu.first_block :] if plan.gpu else ()
    return Footprint(
        dense=loaded_bytes(tensors),
        kv=kv_bytes(on_cpu, plan) + parked_bytes(on_card, plan),
        workspace=_worker_memory(part, on_cpu, plan),
        overhead=GPU_WORKER_BYTES if plan.gpu else CPU_WORKER_BYTES,
        private=sum(each.nbytes for each in tensors if not each.in_place),
    )


def _worker_memory(part: Decoder, on_cpu: Sequence[Block], plan: Plan) -> int:
    # The CPU keeps as float32 what a GPU keeps as float16.
    computing = 2 * sum(working_memory(part, on_cpu, plan)) if on_cpu else 0
    return computing + (pinned_for_steps(part, plan) if plan.gpu else part.state_bytes)


def pinned_for_steps(part: Decoder, plan: Plan) -> int:
    """A GPU rank's inputs and results, and its rings for weights and KV on their way.

    A step's resulting rows go to the next rank, or else to a prediction head.
    """
    floats = 2 * plan.step_tokens * part.residual_size + plan.step_outputs * part.vocabulary_size
    floats += plan.step_tokens * part.hidden_size * (part.vision.levels if part.vision else 0)
    floats += plan.step_tokens * sum(b.ngrams.embedded_size for b in part.blocks if b.ngrams)
    if part.predictor:
        own = drafter_plan(plan)
        floats += (2 * own.step_tokens + own.step_outputs) * part.predictor.residual_size
    rings = STAGING_BYTES + (CPU_ROW_BYTES if plan.gpu and plan.gpu.caches else 0)
    return 4 * floats + part.state_bytes + rings


def shared_bytes(decoder: Decoder, team: Team, parts: Iterable[Decoder]) -> int:
    """The memory through which ranks pass steps, logits, KV pages and the terms of sums."""
    if team.ranks == 1:
        return 0
    plan = team.plans[0]
    # One copy of the hidden states, and for sums two slots a rank.
    copies = decoder.streams + (2 * team.ranks if team.shares else 0)
    floats = copies * plan.step_tokens * decoder.hidden_size
    floats += plan.step_outputs * decoder.vocabulary_size
    pages = sum(_page_bytes(part.blocks) + part.state_bytes for part in parts)
    return 4 * floats + 8 * plan.step_sequences * plan.kv_pages + pages + MIB


def all_expert_bytes(blocks: Iterable[Block]) -> int:
    return sum(block.experts.count * block.experts.bytes_each for block in blocks if block.experts)


def converted_expert_bytes(blocks: Iterable[Block], counts: Iterable[int]) -> int:
    """Of so many experts of each block, what cannot be used from the files' mappings."""
    return sum(
        count * matrices[0].nbytes
        for block, count in zip(blocks, counts, strict=True)
        if (experts := block.experts)
        for matrices in (experts.gate, experts.up, experts.down)
        if not matrices[0].in_place
    )


def _expert_bytes(blocks: Iterable[Block], counts: Iterable[int]) -> int:
    pairs = zip(blocks, counts, strict=True)
    return sum(count * block.experts.bytes_each for block, count in pairs if block.experts)


def loaded_bytes(tensors: Iterable[StoredTensor]) -> int:
    """Matrices stay as they are stored, and all else is loaded as float32."""
    return sum(each.nbytes if _is_matrix(each) else 4 * math.prod(each.shape) for each in tensors)


def _is_matrix(tensor: StoredTensor) -> bool:
    """A convolution has rows too, but no product takes so few inputs."""
    return len(tensor.shape) > 1 and tensor.shape[-1] >= 32


def kv_bytes(blocks: Sequence[Block], plan: Plan) -> int:
    """With the slots of recurrent state."""
    state = sum(block.state_bytes for block in blocks)
    return plan.kv_pages * _page_bytes(blocks) + plan.state_slots * state


def _page_bytes(blocks: Iterable[Block]) -> int:
    return PAGE_TOKENS * sum(block.attention.kv_bytes_per_token for block in blocks)


def _tensors(blocks: Iterable[Block]) -> Iterator[StoredTensor]:
    """The experts' biases have a row for each expert, but are loaded as vectors."""
    for block in blocks:
        vectors = list(filter(None, block.experts.vectors)) if block.experts else []
        for each in block.dense_tensors():
            yield replace(each, shape=(math.prod(each.shape),)) if each in vectors else each
