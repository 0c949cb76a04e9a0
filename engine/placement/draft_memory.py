"""What a draft model takes. All of it lives on rank 0's device."""

from dataclasses import replace

from engine.layers.decoder import Decoder
from engine.placement.footprint import (
    GRAPH_BYTES,
    Footprint,
    all_expert_bytes,
    kv_bytes,
    worker_footprint,
)
from engine.placement.plan import Plan, drafter_plan
from engine.placement.working_memory import working_memory


def draft_footprint(decoder: Decoder, plan: Plan) -> Footprint:
    """Its experts count as dense weights, since they never leave the device."""
    if (draft := decoder.draft) is None:
        return Footprint()
    own, blocks = drafter_plan(plan), draft.blocks
    on_cpu = worker_footprint(draft, blocks, replace(own, gpu=None))
    weights = on_cpu.dense + all_expert_bytes(blocks)
    if plan.gpu is None:
        return replace(on_cpu, dense=weights, overhead=0)
    return Footprint(
        dense=weights,
        kv=kv_bytes(blocks, own),
        workspace=sum(working_memory(draft, blocks, own)),
        overhead=len(blocks) * GRAPH_BYTES,
    )


def draft_transient_bytes(decoder: Decoder, plan: Plan) -> int:
    draft = decoder.draft
    return working_memory(draft, draft.blocks, drafter_plan(plan)).transient if draft else 0
