"""Real chat templates on a vocabulary of bytes and markers, with scripted replies and no worker."""

import json
import re
from functools import cache
from types import SimpleNamespace

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from engine.api.preparer import Preparer
from engine.api.stream import Stream
from engine.parallel.handle import Job
from engine.runtime.requests import Finished, Sampled, Sampling
from engine.text import ChatTemplate, Tokenizer
from tests.peer_files import peer_models_folder

# Each template, with its row of the table.
FAMILIES = {
    "Qwen-Qwen3-0.6B": "Hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "ibm-granite-granite-4.0": "Hermes",
    "ibm-granite-granite-3.3-2B-Instruct": "granite",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "Qwen3-Coder": "Qwen3-Coder",
    "Qwen3.5-4B": "Qwen3-Coder",
    "GLM-4.6": "GLM",
    "GLM-4.7-Flash": "GLM",
    "MiniMax-M2": "MiniMax M2",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "DeepSeek V3",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek V3.1",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek V3.2",
    "deepseek-ai-DeepSeek-V4": "DeepSeek V4",
    "moonshotai-Kimi-K2": "Kimi K2",
    "Kimi-K2-Instruct": "Kimi K2",
    "Kimi-K2-Thinking": "Kimi K2",
    "openai-gpt-oss-120b": "gpt-oss",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral Nemo",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral Small 3.2",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Devstral",
    "google-gemma-4-31B-it": "Gemma 4",
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "Text."},
        "flag": {"type": "string", "description": "More text."},
        "count": {"type": "integer", "description": "A number."},
    },
    "required": ["code"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Runs.", "parameters": PARAMETERS},
    }
    for name in ("run", "check")
]
USER = {"role": "user", "content": "Go"}
_ENDS = "</s> <|im_end|> <|eot_id|> <|end_of_text|> <｜end▁of▁sentence｜> <|call|> <|return|> [e~["
_CONTROL = re.compile(
    r"｜DSML｜|<[|｜][\w▁\"]+[|｜]>|<\|\w+>|<\w+\|>|\[(?:TOOL_CALLS|CALL_ID|ARGS|/?THINK)\]"
)


def source(name):
    """A template's text may stand for its name."""
    return name if "{" in name else (peer_models_folder() / f"{name}.jinja").read_text("utf-8")


class Family:
    def __init__(self, name):
        text = source(name)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(models.BPE({c: id for id, c in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        ends = [*_ENDS.split(), "<|observation|>", "<turn|>", "<|tool_response>"]
        backend.add_special_tokens(["<s>", *ends, *sorted(set(_CONTROL.findall(text)))])
        backend.add_tokens([tag for tag in ("<think>", "</think>", "<tool_call>") if tag in text])
        named = {"bos_token": "<s>", "eos_token": "</s>"}
        self.tokenizer = Tokenizer(backend, named, True, map(backend.token_to_id, ends))
        self.template = ChatTemplate(text, self.tokenizer, "test")
        self.preparer = Preparer(
            SimpleNamespace(
                tokenizer=self.tokenizer,
                template=self.template,
                sight=None,
                sampling=Sampling(),
                decoder=SimpleNamespace(vocabulary_size=backend.get_vocab_size()),
                placement=SimpleNamespace(plan=SimpleNamespace(context=1 << 20)),
                check_ids=lambda ids: None,
                check_length=lambda characters: None,
            )
        )

    def text(self, messages, **options):
        return self.preparer.chat_text(messages, options)

    def prepare(self, messages=(USER,), **options):
        return self.preparer.chat(messages, (), options)

    def reply(self, output, messages=(USER,), reason="end", **options):
        """The finished stream of a model that writes `output`, which is text or ids."""
        tokens = self.tokenizer.encode(output, start=False) if isinstance(output, str) else output
        job = Job(lambda: None)
        job.deliver([*(Sampled(token, None, 0.0) for token in tokens), Finished(reason)])
        stream = Stream(job, self.prepare(messages, **options))
        stream.read()
        return stream


family = cache(Family)


def call(id, name="run", **arguments):
    return {
        "id": id,
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments)},
    }


def asks(*calls, content=None):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def calls_of(stream):
    return [(each.name, json.loads(each.arguments)) for each in stream.tool_calls]
