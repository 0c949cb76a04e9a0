"""How many threads compute, and on which processors."""

from collections import Counter
from itertools import islice, pairwise

from engine.placement.machine import Cpu, Processor
from engine.placement.plan import ThreadPlan

# Unless they are pinned, Windows 10 keeps a process's threads in one group of processors.
PROCESSOR_GROUP = 64


def plan_threads(cpu: Cpu, requested: int | None = None, pools: int | None = None) -> ThreadPlan:
    """Without a number of pools, there is one for each NUMA node if threads can be pinned."""
    count = requested or min(cpu.cores, simultaneous_threads(cpu))
    can_pin = _can_pin(cpu, count)
    pools = min(count, pools or (cpu.nodes if can_pin else 1))
    if not (can_pin and _pinning_helps(cpu, count, pools)):
        return ThreadPlan(count, pools=pools)
    return ThreadPlan(count, tuple(each.id for each in _choose(cpu, count, pools)), pools)


def divide_threads(
    cpu: Cpu, requested: int | None, ranks: int, pools: int | None = None
) -> list[ThreadPlan]:
    """For CPU ranks that all work at once. Each has at least one thread."""
    whole = plan_threads(cpu, requested, pools)
    if whole.count < ranks:
        return [ThreadPlan(1)] * ranks
    pools_each = max(1, whole.pools // ranks)
    return [
        ThreadPlan(len(run), whole.processors[run.start : run.stop], pools_each)
        for run in _equal_runs(whole.count, ranks)
    ]


def simultaneous_threads(cpu: Cpu) -> int:
    """More threads than this take turns, and each step then waits for the last of them."""
    allowed = len(cpu.processors)
    return allowed if cpu.quota is None else max(1, min(allowed, int(cpu.quota)))


def _best_first(cpu: Cpu) -> list[Processor]:
    """P cores, then E cores, then SMT siblings."""
    seen: Counter[int] = Counter()
    sibling = {}
    for processor in cpu.processors:
        sibling[processor] = seen[processor.core]
        seen[processor.core] += 1
    return sorted(cpu.processors, key=lambda each: (sibling[each], -each.performance, each.id))


def _equal_runs(count: int, runs: int) -> list[range]:
    """As the native pool divides its threads."""
    return [range(*edges) for edges in pairwise(-(-count * i // runs) for i in range(runs + 1))]


def _choose(cpu: Cpu, count: int, pools: int) -> list[Processor]:
    """Each pool takes the best of its own nodes, and others only once those are used up."""
    free = _best_first(cpu)
    nodes = sorted({processor.node for processor in free})
    own = []
    for pool, run in enumerate(_equal_runs(count, pools)):
        first = pool * len(nodes) // pools
        home = nodes[first : max(first + 1, (pool + 1) * len(nodes) // pools)]
        own.append((run, [each for each in free if each.node in home][: len(run)]))
        free = [each for each in free if each not in own[-1][1]]
    spare = iter(free)
    return [each for run, taken in own for each in (*taken, *islice(spare, len(run) - len(taken)))]


def _can_pin(cpu: Cpu, count: int) -> bool:
    # Under a quota, other containers use these processors too, and would pick the same ones.
    return count <= len(cpu.processors) == simultaneous_threads(cpu)


def _pinning_helps(cpu: Cpu, count: int, pools: int) -> bool:
    if cpu.hybrid or count > PROCESSOR_GROUP or min(pools, cpu.nodes) > 1:
        return True
    # With cores to spare, the OS knows best which of them are idle.
    return count >= cpu.cores and (count < len(cpu.processors) or cpu.nodes > 1)
