"""TabbyAPI's command line for Qwen3-VL-32B in EXL3, on two cards of 16 GB."""

from tests.formats import exl3
from tests.server.programs import running
from tests.setups import arguments
from tests.tiny_vision import data_url, picture, saved, write_vision_model

NAME = "Qwen3-VL-32B-Instruct-exl3"


def test_a_small_model_answers_an_image_on_two_ranks(tmp_path):
    sizes = {"num_attention_heads": 8, "intermediate_size": 256, "max_position_embeddings": 98304}
    exl3.convert(write_vision_model(tmp_path / "models" / NAME, talkative=True, **sizes))
    line = [*arguments(4, tmp_path), "--host", "127.0.0.1", "--port", "0"]

    with running(*line, "--devices", "cpu,cpu", "--threads", "2") as program:

        def reply(seed):
            url = data_url(saved(picture(24, 16, seed)))
            parts = [
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "text", "text": "?"},
            ]
            body = {"model": NAME, "messages": [{"role": "user", "content": parts}]}
            options = {"max_tokens": 12, "temperature": 0}
            answer = program.http.post("/v1/chat/completions", json=body | options).json()
            return answer["choices"][0]["message"]["content"]

        first, other, again = map(reply, (0, 1, 0))
        assert len(first) == 12 and first == again != other
        assert len(program.status()["pids"]) == 2
