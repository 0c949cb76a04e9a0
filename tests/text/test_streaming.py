import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.text import Detokenizer, StopMatcher, load_tokenizer
from tests.tiny_models import END_ID, tiny_model


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tiny_model().write_gguf(tmp_path_factory.mktemp("model") / "tiny.gguf")
    return load_tokenizer(open_checkpoint(str(path)))


def test_a_character_comes_whole_with_its_last_byte(tokenizer):
    stream = Detokenizer(tokenizer)
    chunks = [stream.push(byte) for byte in "🦊龘ñ".encode()]
    assert chunks == ["", "", "", "🦊", "", "", "龘", "", "ñ"]
    assert stream.finish() == ""


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.binary(max_size=3) | st.text(max_size=2).map(str.encode)).map(b"".join))
def test_any_bytes_stream_as_they_decode_at_once(tokenizer, data):
    stream = Detokenizer(tokenizer)
    assert "".join(map(stream.push, data)) + stream.finish() == data.decode(errors="replace")


def test_control_tokens_are_dropped(tokenizer):
    assert Detokenizer(tokenizer).push(END_ID) == ""


def expected_output(text, stops):
    """What may have been shown of `text`, and the stop found, by brute force."""
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end - len(stop)], stop
    starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
    return text[: next(starts, len(text))], None


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=6), max_size=3),
)
def test_only_what_may_be_a_stop_is_held_back(chunks, stops):
    matcher, seen, shown = StopMatcher(stops), "", ""
    for chunk in chunks:
        seen += chunk
        shown += matcher.push(chunk)
        assert (shown, matcher.stopped) == expected_output(seen, stops)
    assert shown + matcher.finish() == (shown if matcher.stopped else seen)


def test_a_stop_does_not_span_the_texts_before_and_after_a_call():
    matcher = StopMatcher([":\n\n"])
    assert matcher.push("See:") + matcher.finish() == "See:"
    assert (matcher.push("\n\nDone"), matcher.stopped) == ("\n\nDone", None)


def test_empty_stop_is_refused():
    with pytest.raises(EngineError, match="stop string is empty"):
        StopMatcher(["x", ""])
