"""Routing by a table: a token's id names its experts, and the router only weighs them."""

from collections.abc import Callable

import numpy as np

from engine.kernels.conversion import read_bytes
from engine.kernels.ops import Gating, Operand, Ops, Routing
from engine.layers.base import Allotment, Lookup
from engine.weights import StoredTensor

_RULED_OUT = -1e9  # added to the logits of all other experts


def read_table(table: StoredTensor) -> np.ndarray:
    """Integers, with a row of experts for each token."""
    return read_bytes(table).view(f"<i{table.format.block_bytes}")


def load_table_router(
    ops: Ops, allotment: Allotment, table: StoredTensor, router: StoredTensor, gating: Gating
) -> Callable[[Operand, Routing], None]:
    chosen, weights = read_table(table), [ops.matrix(router)]

    def rule_out(ids: np.ndarray, logits: np.ndarray) -> None:
        logits[:] = _RULED_OUT
        np.put_along_axis(logits, chosen[ids[:, 0]], 0.0, axis=1)

    fetch = allotment.look_up(Lookup("table_logits", router.shape[0], "float32", 1, rule_out))

    def route(x: Operand, out: Routing) -> None:
        logits = fetch(len(out.experts))
        ops.linear(x, weights, logits, accumulate=True)
        ops.route(logits, gating, out)

    return route
