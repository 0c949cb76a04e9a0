"""Choosing experts from a router's logits.

Ranks must choose alike, on different cards too, so all that decides a choice is exactly rounded.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.operands import ROUNDER
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.ops import Gating, Routing

_TAKEN = tl.constexpr(-(2**31))


@dataclass(frozen=True)
class Gate:
    """What a kernel knows of a `Gating` when it is compiled."""

    experts: int
    top_k: int
    normalise: bool
    sigmoid: bool
    root_softplus: bool
    groups: int
    kept_groups: int
    group_leaders: int

    @staticmethod
    def of(gating: Gating, experts: int, top_k: int) -> "Gate":
        limits = gating.kept_groups < gating.groups
        groups = (gating.groups, gating.kept_groups, gating.group_leaders) if limits else (1, 1, 1)
        scoring = gating.normalise, gating.sigmoid, gating.root_softplus
        return Gate(experts, top_k, *scoring, *groups)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    zeros = tl.zeros(a.shape, tl.float32)
    return tl.fma(a, zeros + b, zeros + c)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """Within an ulp or two, from multiply-adds alone: a card's own is an approximation."""
    x = tl.clamp(x, -85.0, 85.0, propagate_nan=tl.PropagateNan.ALL)
    rounded = _fma(x, 1.4426950408889634, ROUNDER)
    twos = rounded - ROUNDER
    rest = _fma(twos, -1.4286068203094173e-06, _fma(twos, -0.693145751953125, x))
    series = _fma(_fma(_fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = _fma(_fma(_fma(_fma(series, rest, 1 / 6), rest, 0.5), rest, 1.0), rest, 1.0)
    power = ((rounded.to(tl.int32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    return _fma(series, power, 0.0)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    divisor = 1.0 + _exp(-x)
    # Newton's steps from a rough reciprocal: exact division would branch for every expert.
    result = (0x7EF311C7 - divisor.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    for _ in tl.static_range(3):
        result = _fma(_fma(-divisor, result, 1.0), result, result)
    return result


@triton.jit
def own_scores(x: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """Those of a gate that has no softmax."""
    if GATE.root_softplus:
        # log(1 + u) is 2 atanh(u / (2 + u)), whose series is short for u up to 1.
        small = _exp(-tl.abs(x))
        ratio = tl.div_rn(small, 2.0 + small)
        square, series = _fma(ratio, ratio, 0.0), tl.zeros(x.shape, tl.float32)
        for term in tl.static_range(7):
            series = _fma(series, square, 2 / (13 - 2 * term))
        x = tl.sqrt_rn(_fma(series, ratio, tl.where(x < 0, 0.0, x)))
    else:
        x = _sigmoid(x)
    return x


@triton.jit
def _keys(values: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Integers in the floats' order: even a NaN then picks distinct experts that exist."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(exists, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN)


@triton.jit
def _value(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys < 0, -keys | _TAKEN, keys).to(tl.float32, bitcast=True)


@triton.jit
def _in_best_groups(keys: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """[groups, 1], from [groups, members] keys"""
    group, best = tl.arange(0, keys.shape[0]), tl.max(keys, 1)
    if GATE.group_leaders == 2:
        leads = keys == best[:, None]
        tied = tl.sum(leads.to(tl.int32), 1) > 1
        second = tl.where(tied, best, tl.max(tl.where(leads, _TAKEN, keys), 1))
        best = _keys(_value(best) + _value(second), group < GATE.groups)
    mine, other = best[:, None], best[None, :]
    ahead = (other > mine) | ((other == mine) & (group[None, :] < group[:, None]))
    return tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < GATE.kept_groups


@triton.jit
def choose_experts(logits: tl.tensor, bias: tl.tensor, GATE: tl.constexpr) -> tl.tuple:
    """The experts and weights for the row at `logits`. `bias` is a pointer too, or None.

    Both are padded to a power of two, with expert 0 at weight 0. One warp does this fastest.
    Third come the values by which all experts were ranked, as padded [groups, members].
    """
    MEMBERS: tl.constexpr = GATE.experts // GATE.groups
    group = tl.arange(0, triton.next_power_of_2(GATE.groups))[:, None]
    member = tl.arange(0, triton.next_power_of_2(MEMBERS))[None, :]
    ids, exists = group * MEMBERS + member, (group < GATE.groups) & (member < MEMBERS)
    row = tl.load(logits + ids, exists, -float("inf"))
    if GATE.sigmoid:
        ranks = own_scores(row, GATE)
    else:
        ranks, peak = row, _value(tl.max(_keys(row, exists)))
        shares = tl.where(exists, _exp(row - peak), 0.0)
        total = tl.sum(shares)
        if bias is not None or GATE.group_leaders == 2:
            ranks = tl.div_rn(shares, total)
    if bias is not None:
        ranks += tl.load(bias + ids, exists, 0.0)
    keys = _keys(ranks, exists)
    if GATE.groups > 1:
        keys = tl.where(_in_best_groups(keys, GATE), keys, _TAKEN)
    choice = tl.arange(0, triton.next_power_of_2(GATE.top_k))
    experts = tl.zeros(choice.shape, tl.int32)
    for place in tl.static_range(tl.constexpr(GATE.top_k)):
        best = tl.min(tl.where(keys == tl.max(keys), ids, GATE.experts))
        experts, keys = (
            tl.where(choice == place, best, experts),
            tl.where(ids == best, _TAKEN, keys),
        )
    chosen = tl.load(logits + experts)
    weights = own_scores(chosen, GATE) if GATE.sigmoid else _exp(chosen - peak)
    weights = tl.where(choice < GATE.top_k, weights, 0.0)
    if GATE.normalise:
        weights /= tl.sum(weights)
    elif not GATE.sigmoid:
        weights /= total
    return experts, weights, tl.where(exists, ranks, -float("inf"))


@triton.jit
def route_kernel(
    logits: tl.tensor, bias: tl.tensor, experts: tl.tensor, weights: tl.tensor, GATE: tl.constexpr
) -> None:
    token, choice = tl.program_id(0), tl.arange(0, triton.next_power_of_2(GATE.top_k))
    await_inputs()
    chosen, shares, _ = choose_experts(logits + token * GATE.experts, bias, GATE)
    tl.store(experts + token * GATE.top_k + choice, chosen, choice < GATE.top_k)
    tl.store(weights + token * GATE.top_k + choice, shares, choice < GATE.top_k)


def route(logits: torch.Tensor, gating: Gating, out: Routing) -> Launch:
    tokens, experts = logits.shape
    gate = Gate.of(gating, experts, out.experts.shape[1])
    arguments = logits, gating.bias, out.experts, out.weights
    return launch(route_kernel, (tokens,), *arguments, GATE=gate, warps=1, fused=False, early=True)
