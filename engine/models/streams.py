"""The connections of models whose residual has several streams."""

from dataclasses import replace

from engine.kernels.residual_ops import STREAM_COUNTS
from engine.layers.connections import GatedStreams, HyperConnection
from engine.layers.decoder import Block, Decoder
from engine.models.parts import Parts

# The roles of a block's two connections, and of the head's.
BLOCK_ROLES, HEAD_ROLE = ("hc_attn", "hc_ffn"), "output_hc"

_COUNT = ("hc_count", "hc_mult", "hyper_connection.count")
_ROUNDS = ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations")
_MOST_ROUNDS = 1000


def stream_count(parts: Parts) -> int:
    parts.config.require(_COUNT, *STREAM_COUNTS)
    return parts.config.integer(_COUNT)


def gated_streams(parts: Parts, role: str, layer: int | None) -> GatedStreams:
    tensors, streams = parts.tensors, stream_count(parts)
    rank = parts.config.integer(("hc_lowrank", "hyper_connection.low_rank"))
    width = streams * parts.hidden
    up = tensors.take(f"{role}_up.weight", layer, (width, rank))
    if tensors.has(f"{role}_down_inject.weight", layer):
        both = tensors.take(f"{role}_down_inject.weight", layer, (rank + streams, width))
        return GatedStreams(streams, both.rows(0, rank), up, both.rows(rank, rank + streams))
    down = tensors.take(f"{role}_down.weight", layer, (rank, width))
    if role not in BLOCK_ROLES:
        return GatedStreams(streams, down, up)
    inject = tensors.take(f"{role}_inject.weight", layer, (streams, width))
    return GatedStreams(streams, down, up, inject)


def hyper_connection(parts: Parts, role: str, layer: int | None) -> HyperConnection:
    config, take, streams = parts.config, parts.tensors.take, stream_count(parts)
    config.require("hyper_connection.single_pass", False)
    if (rounds := config.integer(_ROUNDS)) > _MOST_ROUNDS:
        raise config.error(_ROUNDS, f"is not supported; the most is {_MOST_ROUNDS}")
    logits, kinds = (streams, 1) if role == HEAD_ROLE else (streams * (2 + streams), 3)
    weights = (
        take(f"{role}_fn.weight", layer, (logits, streams * parts.hidden)),
        take(f"{role}_scale.weight", layer, (kinds,)),
        take(f"{role}_base.weight", layer, (logits,)),
    )
    eps = config.number(("hc_eps", "hyper_connection.epsilon"))
    return HyperConnection(streams, rounds, eps, weights)


def with_streams(
    decoder: Decoder, ending: GatedStreams | HyperConnection, prediction_head: Block | None
) -> Decoder:
    """`ending` joins the streams for the output matrix."""
    head = replace(decoder.head, connection=ending)
    return replace(decoder, streams=ending.streams, head=head, prediction_head=prediction_head)
