"""Runs an Engine for the lab: each line of input is a list of requests to run together."""

import json
import sys
import time
from functools import partial

from engine import Engine, EngineError, Settings

say = partial(print, flush=True)


def run_together(engine, requests):
    began = time.perf_counter()
    streams = [engine.generate(**request) for request in requests]
    for stream in streams:
        for number, _ in enumerate(stream):
            if number == 0:
                say("REPLYING")
    seconds = time.perf_counter() - began
    return [
        {
            "tokens": list(stream.tokens),
            "logprobs": [
                [each.logprob, *each.alternatives.values()]
                for each in (*stream.prompt_logprobs, *stream.logprobs)
            ],
            "cached": stream.usage.cached_tokens,
            "seconds": seconds,
            "reply_seconds": stream.usage.reply_seconds,
        }
        for stream in streams
    ]


if __name__ == "__main__":
    with Engine(sys.argv[1], Settings(**json.loads(sys.argv[2])), on_status=say) as engine:
        say("LOADED")
        for line in sys.stdin:
            try:
                say("ANSWER", json.dumps(run_together(engine, json.loads(line))))
            except EngineError as error:
                say("ANSWER", json.dumps(str(error)))
