"""What lives where: the planner's result, and all that a worker needs to load a model."""

from dataclasses import dataclass, replace

from engine.kernels.ops import SMALL_STEP, pages_for

_DRAFTER_STEP_TOKENS = 512


@dataclass(frozen=True)
class ThreadPlan:
    count: int
    # A logical processor for each thread, or none to leave them to the OS.
    processors: tuple[int, ...] = ()
    # Equal runs of the threads. Each holds and computes a slice of every matrix on its NUMA node.
    pools: int = 1


@dataclass(frozen=True)
class Speeds:
    """What is kept of this machine's calibration."""

    ram: float | None = None  # bytes a second, as is the next
    link: float | None = None
    hand_offs: tuple[tuple[str, float], ...] = ()  # seconds, by each wait method that works


@dataclass(frozen=True)
class GpuPlan:
    index: int  # as the worker's CUDA counts: 0 in a process that has `Plan.environment`
    # Blocks before this one run on the CPU; the others and the head run on the GPU.
    first_block: int
    resident_experts: tuple[int, ...]  # for every block of the model
    uuid: str | None = None  # the card's one name that NVML and CUDA agree on
    arena_bytes: int = 0  # the VRAM to allocate at once: all that is planned but the CUDA context
    transient_bytes: int = 0  # the part of that which only large steps use
    # Whether the plan has room for a cache, as it needs if the cards cannot hold all experts.
    caches: bool = False
    pinned_bytes: int = 0  # of experts that it may copy into pinned RAM
    # Whether its resident experts stay in VRAM for good, as RAM has no room for them.
    locks_experts: bool = False
    borrows_slots: bool = False  # from idle KV pages and working memory
    speeds: Speeds = Speeds()
    capability: tuple[int, int] = (0, 0)  # cards of the same one give the same bits


@dataclass(frozen=True)
class Plan:
    context: int  # the most tokens of one sequence
    threads: ThreadPlan
    gpu: GpuPlan | None = None
    # The most tokens, rows of logits and sequences in one step.
    step_tokens: int = 512
    step_outputs: int = 32
    step_sequences: int = 32
    # Whether RAM has ample room for a copy of the weights that the CPU computes with.
    copy_to_large_pages: bool = False
    # If the experts exceed RAM: its share of those that are not pinned or fixed in VRAM.
    paged_share: float | None = None
    # Further shares, in the RAM of KV pages and of long steps until those are first used.
    kv_loan: float = 0.0
    step_loan: float = 0.0
    # Tokens of KV, shared by all sequences, if that is more than the context.
    kv_tokens: int = 0
    draft_tokens: int = 0  # the most guesses that a step checks for one reply
    # Whether the KV of a card's sliding layers waits in RAM while it lies outside the windows.
    parks_windows: bool = False

    @property
    def all_tokens(self) -> int:
        return max(self.context, self.kv_tokens)

    @property
    def most_paged_share(self) -> float | None:
        share = self.paged_share
        return None if share is None else share + self.kv_loan + self.step_loan

    @property
    def kv_pages(self) -> int:
        return pages_for(self.all_tokens)

    @property
    def state_slots(self) -> int:
        """Of recurrent state: each sequence reads one and writes another, and one is spare."""
        return 2 * self.step_sequences + 1

    @property
    def environment(self) -> dict[str, str]:
        """Variables that the worker sets before its first use of CUDA."""
        return only_card(self.gpu.uuid) if self.gpu and self.gpu.uuid else {}


def drafter_plan(plan: Plan) -> Plan:
    """A head's steps have two rows of input for each token, which must fit the model's step."""
    tokens = min(_DRAFTER_STEP_TOKENS, max(plan.step_tokens // 2, 1))
    return replace(plan, step_tokens=tokens, step_outputs=SMALL_STEP, step_sequences=SMALL_STEP)


def only_card(uuid: str) -> dict[str, str]:
    """The environment in which CUDA sees this card alone, as device 0."""
    return {"CUDA_VISIBLE_DEVICES": uuid}
