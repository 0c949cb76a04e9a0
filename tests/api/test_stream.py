import asyncio
import json
import threading

import pytest

from engine import Engine, EngineError, Settings
from engine.api.events import Finish, Logprobs, Progress, Text
from engine.api.stream import Stream
from engine.parallel.handle import Job
from engine.runtime.requests import Finished, Sampled
from tests.replies.families import family
from tests.tiny_models import END_ID, TEMPLATE, tiny_model


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = tiny_model(talkative=True).write_gguf(tmp_path_factory.mktemp("model") / "m.gguf")
    with Engine(path, Settings("cpu", 1, context=2048)) as opened:
        yield opened


def test_many_tasks_read_their_streams_with_no_thread_apiece(engine):
    options = {"temperature": 0, "max_tokens": 6, "logprobs": 0}
    expected = [engine.chat(f"{number}", **options).read() for number in range(40)]
    threads = threading.active_count()

    async def read(number):
        stream = engine.start(engine.prepare_chat(f"{number}", **options))
        events = [event async for event in stream.async_events()]
        assert threading.active_count() <= threads
        kinds = [type(event) for event in events]
        assert kinds[0] is Progress
        assert kinds[-13:] == [*[Logprobs, Text] * 6, Finish]
        assert events[0].prompt_tokens == events[-1].usage.prompt_tokens
        return "".join(event.text for event in events if isinstance(event, Text))

    async def read_all():
        return await asyncio.gather(*map(read, range(40)))

    assert asyncio.run(read_all()) == expected


def test_a_wait_can_time_out_be_closed_or_end_in_a_fault():
    model = family(TEMPLATE)

    async def read():
        withdrawn = []
        waiting = Stream(Job(lambda: withdrawn.append(True)), model.prepare())
        assert await waiting.next_events(0.01) == []
        threading.Timer(0.01, waiting.close).start()
        (finish,) = await waiting.next_events()
        assert (finish.reason, withdrawn) == ("cancelled", [True])

        failing = Stream(job := Job(lambda: None), model.prepare())
        job.deliver([Sampled(model.tokenizer.encode("a")[-1], None, 0), Finished("error", "Lost")])
        assert await failing.next_events() == [Text("a")]
        with pytest.raises(EngineError, match="Lost"):
            await failing.next_events()

    asyncio.run(read())


def test_the_worker_applies_schemas_forced_calls_and_biases(engine):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    closed = schema | {"additionalProperties": False}
    for stream in (
        engine.chat("hi", json_schema=closed),
        engine.generate("hi", json_schema=closed),
    ):
        assert json.loads(stream.read()) in ({"n": 1}, {"n": 2})
        assert stream.finish_reason == "end"

    tools = [{"name": "pick", "parameters": schema}]
    forced = engine.chat("hi", tools=tools, tool_choice={"name": "pick"}, seed=0)
    assert (forced.read(), forced.finish_reason) == ("", "tool_calls")
    assert json.loads(forced.tool_calls[0].arguments) in ({"n": 1}, {"n": 2})

    assert engine.chat("hi", logit_bias={ord("Z"): 100}, max_tokens=3).read() == "ZZZ"
    assert engine.chat("hi", logit_bias={END_ID: 100}).read() == ""
    with pytest.raises(EngineError, match="no token id 9999"):
        engine.chat("hi", logit_bias={9999: 1})
