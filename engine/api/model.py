"""All that the front knows of a model. Nothing here reads the weights."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING

from engine.api.drafting import with_drafter
from engine.api.opening import describe_layers, idle_quantisation, open_files
from engine.checkpoint import Checkpoint
from engine.errors import EngineError
from engine.measurement.calibration import Calibration
from engine.measurement.survey import survey_machine, with_disk_speed
from engine.parallel.process import WorkerProcess
from engine.placement.planner import place
from engine.placement.team import Team
from engine.runtime.requests import Sampling
from engine.settings import Settings
from engine.text import ChatTemplate, load_chat_template, load_tokenizer

if TYPE_CHECKING:
    from engine.api.sight import Sight

# For whatever a checkpoint leaves unsaid.
FALLBACK_SAMPLING = Sampling(temperature=0.7, top_k=50)
# Longer text is refused without being tokenized, which takes about a second a megabyte.
SPARE_CHARACTERS, CHARACTERS_PER_TOKEN = 1 << 20, 16


class TextTooLongError(EngineError):
    """So long that it is not worth tokenizing."""

    def __init__(self, characters: int, context: int) -> None:
        super().__init__(characters, context)
        self.characters = characters
        self.context = context

    def __str__(self) -> str:
        return (
            f"The prompt has {self.characters:,} characters, far more than the context of "
            f"{self.context:,} tokens holds. Shorten the prompt or raise --context."
        )


class Model:
    def __init__(
        self,
        name: str,
        settings: Settings,
        on_status: Callable[[str], None],
        on_download: Callable[[str], None],
        worker: WorkerProcess | None = None,
    ) -> None:
        """With several machines, it meets the others through `worker`."""
        request = settings.placement_request()
        self._checkpoint = open_files(name, settings, on_download)
        layers = describe_layers(self._checkpoint, settings)
        self.decoder = with_drafter(layers, self._checkpoint, settings, on_download)
        self.tokenizer = load_tokenizer(self._checkpoint)
        if note := idle_quantisation(self._checkpoint, self.decoder):
            on_status(note)
        if self.decoder.vision and (projector := self._checkpoint.projector):
            on_status(f"Vision tower: {projector.path}")
        if request.tokens is None and settings.preferred_context is not None:
            context = min(settings.preferred_context, self.decoder.max_context)
            request = replace(request, context=context)
        self.introduce: Callable[[WorkerProcess], None] = lambda worker: None
        if settings.machines is None:
            machine = survey_machine(request, on_status)
            self.placement = with_disk_speed(
                place(self.decoder, request, machine), machine, on_status
            )
        else:
            from engine.hosts.agreement import Agreement

            assert worker
            agreement = Agreement(name, self.decoder, settings, request, on_status)
            agreement.lead(worker)
            machine, self.placement = agreement.machine, agreement.placement
            self.introduce = agreement.reach
        self._calibration, self._calibrating = Calibration(machine, on_status), threading.Lock()
        self.sampling = _default_sampling(self._checkpoint, on_status)
        if settings.chat_template is not None:
            self.template = self._load_template(settings.chat_template)

    @cached_property
    def template(self) -> ChatTemplate:
        """A base model has none, and can still continue text."""
        return self._load_template(None)

    def team(self) -> Team:
        """The placement's, for loading. The first call on a machine may measure its speeds."""
        with self._calibrating:
            return self._calibration.calibrated(self.placement.layout)

    @cached_property
    def sight(self) -> "Sight | None":
        if self.decoder.vision is None:
            return None
        from engine.api.sight import Sight

        return Sight(self.decoder.vision, self.tokenizer, self.placement.plan.context)

    def text_tokens(self, text: str) -> list[int]:
        self.check_length(len(text))
        return self.tokenizer.encode(text)

    def check_ids(self, tokens: Sequence[int]) -> None:
        size = self.decoder.vocabulary_size
        for token in (min(tokens), max(tokens)) if len(tokens) else ():
            if not 0 <= token < size:
                raise EngineError(
                    f"There is no token id {token}: this model's ids run from 0 to {size - 1}. "
                    "Check that the ids and the tokenizer belong to this model."
                )

    def _load_template(self, override: str | None) -> ChatTemplate:
        return load_chat_template(self._checkpoint, self.tokenizer, override)

    def check_length(self, characters: int) -> None:
        context = self.placement.plan.context
        if characters > SPARE_CHARACTERS + CHARACTERS_PER_TOKEN * context:
            raise TextTooLongError(characters, context)


def _default_sampling(checkpoint: Checkpoint, on_status: Callable[[str], None]) -> Sampling:
    sampling = FALLBACK_SAMPLING
    for name, value in asdict(checkpoint.sampling).items():
        try:
            sampling = sampling if value is None else replace(sampling, **{name: value})
        except EngineError as error:
            on_status(f"A sampling default of {checkpoint.path} is ignored: {error}")
    return sampling
