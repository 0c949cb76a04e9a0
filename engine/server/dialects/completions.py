"""OpenAI's /v1/completions."""

import codecs
from collections import defaultdict
from collections.abc import Iterator, Sequence

from engine.api.events import Event, Finish, Logprobs, Text
from engine.api.stream import Stream
from engine.runtime.requests import Logprob
from engine.server.body import Field, Json
from engine.server.dialects.openai import (
    FINISH_REASONS,
    ChoicesReply,
    finite,
    read_samples,
    spell_token,
    without_end,
)
from engine.server.dialects.options import OptionReader
from engine.server.generation import Frame, Generation
from engine.server.limits import MAX_CHOICES, MAX_TOP_LOGPROBS

DEFAULT_MAX_TOKENS = 16  # this API's own


def read_request(body: Field) -> Generation:
    body["suffix"].unsupported("Write the model's own fill-in-the-middle tokens into the prompt.")
    samples = read_samples(body)
    if body["best_of"] and body["best_of"].integer() > samples:
        body["best_of"].unsupported("Ask for n choices with logprobs, and pick one.")
    options = OptionReader(body)
    if "max_tokens" not in body.mapping():
        options.values["max_tokens"] = DEFAULT_MAX_TOKENS
    options.max_tokens(body["max_tokens"])
    format = body["response_format"]
    options.output_format(format, format["schema"] or format["json_schema"]["schema"])
    if (field := body["logprobs"]) and field.value is not False:
        options.put("logprobs", field, field.integer(0, MAX_TOP_LOGPROBS))
        if body["echo"].flag():
            options.put("prompt_logprobs", field, field.integer())
    prompts = _read_prompts(body["prompt"])
    if len(prompts) * samples > MAX_CHOICES:
        raise body["prompt"].error(f"and n together ask for more than {MAX_CHOICES} choices.")
    return Generation(
        body["model"].text(""),
        options.values,
        prompts=prompts,
        samples=samples,
        stream=body["stream"].flag(),
        spellings=options.spellings | {"messages": "prompt"},
    )


def _read_prompts(field: Field) -> list[str | list[int]]:
    def read(prompt: Field) -> str | list[int]:
        return prompt.value if isinstance(prompt.value, str) else [id.integer(0) for id in prompt]

    if not isinstance(field.value, str | list) or field.value == []:
        raise field.error("must be a string, a list of token ids, or a list of either.")
    several = isinstance(field.value, list) and isinstance(field.value[0], str | list)
    return [read(each) for each in field] if several else [read(field)]


class _Choice:
    """What has not been sent yet, and where in the text the next token begins."""

    def __init__(self) -> None:
        self.begun = False
        self.pieces: list[str] = []
        self.logprobs: Json = _no_logprobs()
        self._offset = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add_token(self, data: bytes, logprob: float | None, top: Json | None) -> None:
        row = (spell_token(data), logprob, top, self._offset)
        for column, value in zip(self.logprobs.values(), row, strict=True):
            column.append(value)
        self._offset += len(self._utf8.decode(data))


def _no_logprobs() -> Json:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Field) -> None:
        super().__init__(read_request(body), body)
        self._echo = body["echo"].flag()
        self._choices: dict[int, _Choice] = defaultdict(_Choice)

    def take(self, choice: int, event: Event) -> Iterator[Frame]:
        unsent = self._choices[choice]
        if self._echo and not unsent.begun:
            self._echo_prompt(choice)
        match event:
            case Logprobs(items, of_prompt):
                for item in items if of_prompt else without_end(self, items):
                    self._add_token(unsent, item)
            case Text(text):
                unsent.pieces.append(text)
                if self.generation.stream:
                    yield self.chunk(self._flush(choice, None))
            case Finish(reason) if self.generation.stream:
                yield self.chunk(self._flush(choice, FINISH_REASONS[reason]))

    def whole(self, streams: Sequence[Stream]) -> Json:
        reasons = (FINISH_REASONS[str(stream.finish_reason)] for stream in streams)
        return self.body([self._flush(*each) for each in enumerate(reasons)], streams)

    def _echo_prompt(self, index: int) -> None:
        unsent, ids = self._choices[index], self.prepared[index].prompt
        prompt = self.generation.prompts[index // self.generation.samples]
        unsent.begun = True
        unsent.pieces.append(prompt if isinstance(prompt, str) else self.engine.detokenize(prompt))
        unsent.add_token(self.engine.token_bytes(ids[0]), None, None)

    def _add_token(self, unsent: _Choice, item: Logprob) -> None:
        spelling = self.engine.token_bytes
        candidates = item.alternatives | {item.token: item.logprob}
        top = {spell_token(spelling(id)): finite(value) for id, value in candidates.items()}
        unsent.add_token(spelling(item.token), finite(item.logprob), top)

    def _flush(self, index: int, reason: str | None) -> Json:
        unsent = self._choices[index]
        text = "".join(unsent.pieces)
        logprobs = unsent.logprobs if "logprobs" in self.generation.options else None
        unsent.pieces, unsent.logprobs = [], _no_logprobs()
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}
