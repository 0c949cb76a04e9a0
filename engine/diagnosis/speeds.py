"""The self-test's measurements, as findings."""

from engine.diagnosis.report import Finding
from engine.kernels.gpu.wait_choice import preferred_wait
from engine.measurement.speeds import WAIT_METHODS, Figures


def ram_finding(figures: Figures) -> Finding:
    return Finding("", f"{show_rate(figures['ram'])} read", {"bytes_per_second": figures["ram"]})


def card_finding(figures: Figures) -> Finding:
    rates = {name: figures[name] for name in ("vram", "to_gpu", "from_gpu")}
    hand_offs = {name: figures[name] for name in WAIT_METHODS if name in figures}
    chosen = preferred_wait(hand_offs)
    vram, up, down = map(show_rate, rates.values())
    times = ", ".join(f"{seconds * 1e6:.0f} us by {name}" for name, seconds in hand_offs.items())
    summary = f"VRAM {vram}; PCIe {up} to the GPU, {down} back\nhand-off {times}; {chosen} is used"
    data = {"bytes_per_second": rates, "hand_off_seconds": hand_offs, "wait_method": chosen}
    return Finding("", summary, data)


def show_rate(rate: float) -> str:
    return f"{rate / 1e9:.1f} GB/s"
