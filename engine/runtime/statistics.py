"""What an engine is doing now, and what it has done."""

from collections import deque
from dataclasses import astuple, dataclass, field

from engine.kernels.ops import ExpertCounts

RATE_SECONDS = 3.0


@dataclass
class Totals:
    requests: int = 0  # those that were started
    prompt_tokens: int = 0
    cached_tokens: int = 0  # those of the prompts whose KV was reused
    generated_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    drafted_tokens: int = 0  # guesses that a step has checked
    accepted_tokens: int = 0  # those that were right, and so spared a step

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Statistics:
    running: int = 0
    waiting: int = 0
    # The room in the KV pages, and how much of it running requests and idle conversations hold.
    kv_tokens: int = 0
    kv_used_tokens: int = 0
    kv_cached_tokens: int = 0
    ram_cache_bytes: int = 0
    disk_cache_bytes: int = 0
    # Tokens a second of all requests together, over the last seconds of such work. Else zero.
    prompt_rate: float = 0.0
    reply_rate: float = 0.0
    # The share of routed experts that replies found in VRAM. None where no cache holds experts.
    expert_hit_rate: float | None = None
    experts: ExpertCounts | None = None  # of the first card's cache, if it has one
    totals: Totals = field(default_factory=Totals)

    @property
    def prefix_hit_rate(self) -> float | None:
        totals = self.totals
        return totals.cached_tokens / totals.prompt_tokens if totals.prompt_tokens else None

    @property
    def draft_acceptance(self) -> float | None:
        totals = self.totals
        return totals.accepted_tokens / totals.drafted_tokens if totals.drafted_tokens else None


class RateMeter:
    """Tokens a second over the latest steps that together took RATE_SECONDS."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, int]] = deque()
        self._seconds, self._tokens = 0.0, 0

    @property
    def rate(self) -> float:
        return self._tokens / self._seconds if self._seconds > 0 else 0.0

    def note(self, seconds: float, tokens: int) -> None:
        self._steps.append((seconds, tokens))
        self._seconds += seconds
        self._tokens += tokens
        while self._seconds - self._steps[0][0] >= RATE_SECONDS:
            seconds, tokens = self._steps.popleft()
            self._seconds -= seconds
            self._tokens -= tokens
