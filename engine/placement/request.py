"""What the user asks of the placement."""

import re
from dataclasses import dataclass

from engine.errors import EngineError

MAX_THREADS = 1024
MAX_VRAM_GIB = 1 << 20
MAX_RANKS = 32
MAX_TOKENS = 1 << 24
MIN_STEP_TOKENS, MAX_STEP_TOKENS = 16, 1 << 16
MAX_RUNNING = 1024
MAX_EXPERTS = 1 << 16
MAX_DRAFT_TOKENS = 7  # with the token before them, they fill a recorded step
TENSOR, LAYER = "tensor", "layer"


@dataclass(frozen=True)
class Request:
    """The flags' values. None leaves the choice to the planner."""

    devices: str | None = None
    threads: int | None = None
    vram_gib: float | None = None
    context: int | None = None
    tensor_parallel_size: int | None = None
    split: str | None = None
    thread_pools: int | None = None
    vram_share: float | None = None
    gpu_experts: int | None = None
    kv_tokens: int | None = None
    step_tokens: int | None = None
    max_running: int | None = None
    draft_tokens: int | None = None

    def __post_init__(self) -> None:
        _check_range("threads", self.threads, 1, MAX_THREADS)
        _check_range("thread-pools", self.thread_pools, 1, MAX_THREADS)
        _check_range("tensor-parallel-size", self.tensor_parallel_size, 1, MAX_RANKS)
        _check_range("gpu-experts", self.gpu_experts, 0, MAX_EXPERTS)
        _check_range("kv-tokens", self.kv_tokens, 1, MAX_TOKENS)
        _check_range("step-tokens", self.step_tokens, MIN_STEP_TOKENS, MAX_STEP_TOKENS)
        _check_range("max-running", self.max_running, 1, MAX_RUNNING)
        _check_range("draft-tokens", self.draft_tokens, 0, MAX_DRAFT_TOKENS)
        if self.vram_share is not None and not 0 < self.vram_share <= 1:
            raise EngineError(
                f"--vram-share must be above 0 and at most 1, such as 0.9, not {self.vram_share}."
            )
        if self.vram_gib is not None and not 0 <= self.vram_gib <= MAX_VRAM_GIB:
            raise EngineError(f"--vram-gib must be a size in GiB, such as 8, not {self.vram_gib}.")
        if self.context is not None and self.context < 1:
            raise EngineError(f"--context must be at least 1 token, not {self.context}.")
        if self.context and self.kv_tokens and self.context > self.kv_tokens:
            raise EngineError(
                f"--context {self.context} does not fit in --kv-tokens {self.kv_tokens}, which "
                "all requests share. Lower the one, or raise the other."
            )
        if self.split not in (None, TENSOR, LAYER):
            raise EngineError(f"--split must be {TENSOR} or {LAYER}, not {self.split!r}.")
        self._check_devices()
        self._check_size()

    @property
    def tokens(self) -> int | None:
        """Of KV, for all sequences together."""
        return self.kv_tokens or self.context

    @property
    def ranks(self) -> int | None:
        if len(self._names) > 1 or self.card_indices:
            return len(self._names)
        return self.tensor_parallel_size or (None if self.allows_gpu else 1)

    @property
    def splits(self) -> tuple[str, ...]:
        """Those that the planner may choose from."""
        if self.split:
            return (self.split,)
        return (TENSOR,) if self.ranks else (LAYER, TENSOR)

    @property
    def requires_gpu(self) -> bool:
        if self._names:
            return self._names[0] != "cpu"
        return (self.tensor_parallel_size or 1) > 1

    @property
    def allows_gpu(self) -> bool:
        return self.requires_gpu or (not self._names and self.vram_gib != 0)

    @property
    def card_indices(self) -> tuple[int, ...]:
        """Each rank's card, if they are named."""
        return tuple(int(name.partition(":")[2]) for name in self._names if ":" in name)

    @property
    def _names(self) -> list[str]:
        if self.devices is None:
            return []
        return [name.strip() for name in self.devices.lower().split(",")]

    def _check_devices(self) -> None:
        names = self._names
        if len(names) > MAX_RANKS:
            raise EngineError(f"--devices names {len(names)} devices. Name {MAX_RANKS} at most.")
        if not all(re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", name) for name in names):
            raise EngineError(
                "--devices must be cpu, cuda or cuda:N, or a list such as cuda:0,cuda:1, "
                f"not {self.devices!r}."
            )
        if "cpu" in names and set(names) != {"cpu"}:
            raise EngineError(
                f"--devices {self.devices!r} mixes the CPU with GPUs. Name only the GPUs: the CPU "
                "takes whatever does not fit on them."
            )
        if "cuda" in names and len(names) > 1:
            raise EngineError(
                f"--devices {self.devices!r} must give each card's number, as in cuda:0,cuda:1."
            )

    def _check_size(self) -> None:
        size = self.tensor_parallel_size
        if size is None:
            return
        if size != self.ranks:
            raise EngineError(
                f"--tensor-parallel-size is {size}, but --devices {self.devices!r} names "
                f"{self.ranks}. Make them agree, or pass only one of them."
            )
        if size > 1 and self.vram_gib == 0 and not self._names:
            raise EngineError(
                f"--tensor-parallel-size {size} needs GPUs, but --vram-gib 0 declines them. "
                "Drop one of the two flags."
            )


def _check_range(flag: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise EngineError(f"--{flag} must be from {least} to {most}, not {value}.")
