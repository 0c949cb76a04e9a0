"""A plain description of a machine, so that planning needs no hardware."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Processor:
    """A logical processor."""

    id: int
    core: int  # SMT siblings share it
    performance: int = 0  # higher is faster: P cores are above E cores
    node: int = 0


@dataclass(frozen=True)
class Cpu:
    processors: tuple[Processor, ...]  # only those in the affinity mask
    quota: float | None = None  # a container's CPU time, in processors

    @property
    def cores(self) -> int:
        return len({processor.core for processor in self.processors})

    @property
    def nodes(self) -> int:
        return len({processor.node for processor in self.processors})

    @property
    def hybrid(self) -> bool:
        return len({processor.performance for processor in self.processors}) > 1


@dataclass(frozen=True)
class Memory:
    """Bytes of RAM, inside any container limit."""

    total: int
    available: int  # counting the file cache, which the OS gives up on demand
    # None where the OS overcommits.
    commit_limit: int | None = None
    commit_available: int | None = None
    speed: float | None = None  # bytes a second that decoding reads, if measured
    disk_speed: float | None = None  # the same for the model's disk
    pin_limit: int | None = None  # the user's, on all pinned RAM


@dataclass(frozen=True)
class Link:
    generation: int
    lanes: int


@dataclass(frozen=True)
class CardSpeed:
    vram: float  # bytes a second
    # Seconds for a round trip through RAM: by the wait method in use, and when the host drives it.
    hand_off: float
    host_hand_off: float


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int
    cuda_cores: int | None = None
    # It drives a display, or Windows may move desktop programs onto it.
    serves_desktop: bool = False
    link: Link | None = None  # as it is now: an idle card lowers its generation
    best_link: Link | None = None
    speed: CardSpeed | None = None  # if measured


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]  # the newest CUDA that it supports


@dataclass(frozen=True)
class Gpus:
    driver: Driver | None = None
    driver_fault: str | None = None  # why an installed driver does not answer
    cards: tuple[Card, ...] = ()  # cards[n] is cuda:n
    hidden: int = 0  # how many more CUDA_VISIBLE_DEVICES leaves out


@dataclass(frozen=True)
class Software:
    """What the GPU back end stands on. None means not installed."""

    torch: str | None = None
    torch_cuda: tuple[int, int] | None = None
    triton: str | None = None
    # Triton compiles a small Python extension at its first start.
    has_c_compiler: bool = True
    has_python_headers: bool = True


@dataclass(frozen=True)
class Machine:
    cpu: Cpu
    memory: Memory
    gpus: Gpus = Gpus()
    software: Software = Software()
    windows: bool = False  # it decides which commands a remedy names
