"""The fixed workloads of `engine.bench`, which benchmarks/peer.py runs too."""

from collections.abc import Collection
from dataclasses import dataclass

USUAL = ("decode", "prefill512", "prefill8k")
WORKLOADS = (*USUAL, "decode32k", "turn30")
# Ids start again from 0 here, where the walk of a generated model ends.
ID_LIMIT = 16384
PROMPT_8K, PROMPT_32K = range(2000, 10192), range(32000)
STEPS_32K = 128
# The median of several turns counts, as one is too short to time.
TURN_TOKENS, TURNS = 30, 7


@dataclass(frozen=True)
class Trial:
    """One greedy request. Its prefill gives the first token, and each decode step another."""

    name: str
    prompt: range
    decode_steps: int = 0
    reuses: bool = False  # whether it may start from what earlier ones left

    @property
    def ids(self) -> list[int]:
        return wrapped(self.prompt)


def wrapped(ids: range) -> list[int]:
    return [token % ID_LIMIT for token in ids]


def context_for(workloads: Collection[str]) -> int:
    return 32768 if "decode32k" in workloads else 16384


def plan_trials(workloads: Collection[str]) -> list[Trial]:
    decodes = "decode" in workloads or "decode32k" in workloads
    trials = [Trial("warm-up", range(12000, 12512), 256 * decodes)]
    if "decode" in workloads or "prefill512" in workloads:
        trials.append(Trial("prefill512", range(512), 512 * ("decode" in workloads)))
    if "prefill8k" in workloads:
        trials.append(Trial("prefill8k", PROMPT_8K))
    if "turn30" in workloads:
        for turn in range(TURNS + 1):
            chat = range(PROMPT_8K.start, PROMPT_8K.stop + turn * TURN_TOKENS)
            trials.append(Trial("turn30" if turn else "chat", chat, reuses=True))
    if "decode32k" in workloads:
        trials.append(Trial("prefill32k", PROMPT_32K, STEPS_32K))
    return trials
