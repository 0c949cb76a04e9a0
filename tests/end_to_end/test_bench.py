import json

from engine import Engine, Settings
from engine.measurement.workloads import Trial, plan_trials
from tests.end_to_end.programs import CPU, run
from tests.tiny_models import tiny_model


def test_the_workloads_are_as_documented():
    assert plan_trials(["decode", "prefill512", "prefill8k"]) == [
        Trial("warm-up", range(12000, 12512), 256),
        Trial("prefill512", range(512), 512),
        Trial("prefill8k", range(2000, 10192), 0),
    ]


def test_it_prints_one_json_object_and_writes_the_greedy_ids(tmp_path):
    settings = {"vocab_size": 13000, "max_position_embeddings": 32768, "num_hidden_layers": 1}
    model = tiny_model(**settings).write_gguf(tmp_path / "m.gguf")
    result = run("bench", model, "--json", "--ids", tmp_path / "ids.json", *CPU)
    rates = json.loads(result.out)
    assert list(rates) == ["decode", "prefill512", "prefill8k"]
    assert all(rate > 0 for rate in rates.values())
    assert "Context 16,384" in result.err

    requests = json.loads((tmp_path / "ids.json").read_text("utf-8"))["requests"]
    assert [len(request["ids"]) for request in requests] == [257, 513, 1]
    with Engine(model, Settings("cpu", 1, context=16384)) as engine:
        stream = engine.generate(range(512), temperature=0, max_tokens=513, ignore_end=True)
        stream.read()
    assert requests[1]["ids"] == stream.tokens


def test_a_small_model_runs_the_workloads_that_fit(tmp_path):
    model = tiny_model().write_gguf(tmp_path / "m.gguf")
    result = run("bench", model, "--workloads", "prefill512", "--json", *CPU)
    assert list(json.loads(result.out)) == ["prefill512"]
    refused = run("bench", model, *CPU)
    assert (refused.status, refused.out) == (1, "")
    assert "8,193" in refused.err
    assert "needs the workload decode" in run("bench", model, "--workloads=turn30", "--profile").err


def test_the_long_workloads_end_on_the_walk_and_each_turn_adds_30_tokens():
    _, chat, *turns, long = plan_trials(["turn30", "decode32k"])
    assert [len(each.ids) for each in (chat, *turns)] == list(range(8192, 8192 + 8 * 30, 30))
    assert all(each.reuses and each.ids[:8192] == chat.ids for each in turns)
    assert (len(long.ids), long.decode_steps) == (32000, 128)
    assert long.ids[-1] + 129 < max(long.ids) == 16383
