"""The options of one request."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, cast

from engine.replies.formats import EFFORTS
from engine.runtime.requests import Request, Sampling, require

MAX_BIAS = 100
_SAMPLING = frozenset(field.name for field in fields(Sampling))


class Options(TypedDict, total=False):
    """What is left out or None takes its default, which for sampling is the checkpoint's."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    json_schema: Mapping[str, Any] | None
    stop: str | Sequence[str] | None
    # How many alternatives to give with each log-probability.
    logprobs: int | None
    prompt_logprobs: int | None
    ignore_end: bool
    reuse_prefix: bool


class ChatOptions(Options, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    # The reply goes on from the last message, which is the assistant's.
    prefill: bool | None


def check_names(options: Options, kind: type) -> None:
    if unknown := sorted(options.keys() - kind.__annotations__.keys()):
        raise TypeError(f"unknown option {unknown[0]!r}")


def options_from_flags(parsed: argparse.Namespace) -> ChatOptions:
    """Bad values are refused here, before any model is opened."""
    given = {
        name: value for name, value in vars(parsed).items() if name in ChatOptions.__annotations__
    }
    options = cast(ChatOptions, given)
    make_request((0,), options, Sampling(), frozenset())
    stop_strings(options)
    reasoning_effort(options)
    return options


def make_request(
    prompt: tuple[int, ...], options: Options, defaults: Sampling, end_tokens: frozenset[int]
) -> Request:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if "logit_bias" in given:
        given["logit_bias"] = _bias_pairs(given["logit_bias"])
    return Request(
        prompt,
        replace(defaults, **{name: given[name] for name in given.keys() & _SAMPLING}),
        options.get("max_tokens"),
        frozenset() if options.get("ignore_end") else end_tokens,
        options.get("logprobs"),
        options.get("prompt_logprobs"),
        given.get("reuse_prefix", True),
    )


def stop_strings(options: Options) -> tuple[str, ...]:
    stop = options.get("stop")
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    for each in stops:
        require("stop", each, isinstance(each, str) and each != "", "text that is not empty")
    return stops


def reasoning_effort(options: ChatOptions) -> str | None:
    effort = options.get("reasoning_effort")
    require("reasoning_effort", effort, effort in (None, *EFFORTS), f"one of {', '.join(EFFORTS)}")
    return effort


def _bias_pairs(bias: Any) -> tuple[tuple[int, float], ...]:
    expected = f"a mapping from token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}"
    require("logit_bias", bias, isinstance(bias, Mapping), expected)
    for token, amount in bias.items():
        holds = (
            isinstance(token, Integral)
            and isinstance(amount, Real)
            and abs(cast(float, amount)) <= MAX_BIAS
        )
        require("logit_bias", {token: amount}, holds, expected)
    return tuple((int(token), float(amount)) for token, amount in bias.items())
