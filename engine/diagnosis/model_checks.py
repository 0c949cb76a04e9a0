"""A model's files, tokenizer, template and placement, from its headers alone."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from engine.api.drafting import with_drafter
from engine.api.opening import describe_layers, expert_samples, open_files
from engine.checkpoint import Checkpoint
from engine.diagnosis.report import Finding, failure
from engine.errors import EngineError
from engine.layers.decoder import Decoder
from engine.measurement.jobs import Progress
from engine.measurement.survey import survey_machine, with_disk_speed
from engine.placement.machine import Machine
from engine.placement.obstacles import Obstacle
from engine.placement.planner import Placement, Request, place
from engine.placement.sizes import show_size
from engine.settings import Settings
from engine.text import load_chat_template, load_tokenizer

SAMPLE = "Hello, world: 123 é 你好"


def check_model(
    name: str, settings: Settings, machine: Machine, on_status: Progress
) -> Iterator[Finding]:
    """Each part is checked even if another fails, so that one run names every fault."""
    try:
        checkpoint = open_files(name, settings, None)
    except EngineError as error:
        yield failure("Model files", str(error))
        return
    yield _files(checkpoint)
    decoder = None
    try:
        decoder = describe_layers(checkpoint, settings)
        yield _architecture(checkpoint, decoder)
        decoder = with_drafter(decoder, checkpoint, settings, None)
    except EngineError as error:
        yield failure("Architecture", str(error))
    yield from _text(checkpoint, settings.chat_template)
    if decoder:
        yield from _placement(decoder, settings.placement_request(), machine, on_status)


def _files(checkpoint: Checkpoint) -> Finding:
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.format.name] += tensor.nbytes
    files = len({tensor.path for tensor in checkpoint.tensors.values()})
    formats = ", ".join(f"{name} {show_size(size)}" for name, size in sizes.most_common())
    summary = f"{checkpoint.path}\n{files} file{'s' * (files != 1)}, complete: {formats}"
    data = {"path": str(checkpoint.path), "files": files, "formats": dict(sizes)}
    return Finding("Model files", summary, data)


def _architecture(checkpoint: Checkpoint, decoder: Decoder) -> Finding:
    blocks = len(decoder.blocks)
    experts = max(block.experts.count if block.experts else 0 for block in decoder.blocks)
    kind = f"{experts} experts a layer" if experts else "dense"
    if formats := sorted({each.format.name for each in expert_samples(decoder)}):
        kind += f", run as {', '.join(formats)}"
    data = {"name": checkpoint.architecture, "blocks": blocks, "experts": experts}
    return Finding("Architecture", f"{checkpoint.architecture}, {blocks} blocks, {kind}", data)


def _text(checkpoint: Checkpoint, override: str | None) -> Iterator[Finding]:
    try:
        tokenizer = load_tokenizer(checkpoint)
        returned = tokenizer.decode(tokenizer.encode(SAMPLE))
    except EngineError as error:
        yield failure("Tokenizer", str(error))
        return
    intact = returned.strip() == SAMPLE
    lossy = Obstacle(f"{SAMPLE!r} comes back as {returned!r}.")
    finding = Finding("Tokenizer", "encodes and decodes")
    yield finding.flagged(None if intact else lossy, "warning")
    try:
        template = load_chat_template(checkpoint, tokenizer, override)
        prompt = template.render([{"role": "user", "content": SAMPLE}])
    except EngineError as error:
        yield failure("Chat template", str(error))
        return
    deaf = Obstacle("It leaves out the user's message.", "pass another with --chat-template FILE")
    finding = Finding("Chat template", "renders a chat", {"prompt": prompt})
    yield finding.flagged(None if SAMPLE in prompt else deaf)


def _placement(
    decoder: Decoder, request: Request, machine: Machine, on_status: Progress
) -> Iterator[Finding]:
    try:
        machine = survey_machine(request, on_status, machine)
        placement = with_disk_speed(place(decoder, request, machine), machine, on_status)
    except EngineError as error:
        yield failure("Placement", str(error))
        return
    data = {
        "devices": placement.devices,
        "team": asdict(placement.team),
        "ram": asdict(placement.ram),
        "vram": [asdict(each) for each in placement.vram],
        "notes": placement.notes,
    }
    yield Finding("Placement", placement.table(), data)
    if len(placement.candidates) > 1:
        yield _predictions(placement)


def _predictions(placement: Placement) -> Finding:
    cards = (chosen.card for each in placement.candidates for chosen in each.layout.cards)
    measured = bool(placement.memory.speed) and all(card.speed for card in cards)
    basis = "measured" if measured else "assumed"
    heading = f"Decoding, predicted from {basis} bandwidths and hand-off times:"
    candidates = [
        {
            "devices": each.layout.devices,
            "split": each.layout.split,
            "context": each.layout.team.plans[0].context,
            "predicted_tokens_per_second": 1 / each.seconds,
        }
        for each in placement.candidates
    ]
    data = {"basis": basis, "candidates": candidates}
    return Finding("Predictions", f"{heading}\n{placement.predictions()}", data)
