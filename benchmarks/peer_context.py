"""The workloads on llama.cpp, at one setting."""

import ctypes
import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import llama_cpp as ll
import numpy as np

from benchmarks.peer_cases import Case
from engine.measurement.workloads import (
    PROMPT_8K,
    PROMPT_32K,
    STEPS_32K,
    TURN_TOKENS,
    TURNS,
    wrapped,
)

Model: TypeAlias = Any
Rates: TypeAlias = dict[str, float]

BATCH = 8192
# A batch size that suits decoding would take minutes over a long prompt. So all but its last
# tokens are read once, in large batches, and each setting starts from a copy of that KV.
_LONG_PROMPTS = {"decode32k": PROMPT_32K, "turn30": PROMPT_8K}
_LAST_TOKENS, _READING_UBATCH = 256, 4096
_saved_kv: dict[tuple[str, bool], Any] = {}  # by workload and flash attention, for the one model


class Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


@ll.llama_log_callback
def quiet(level: int, text: bytes, user: Any) -> None:
    if (b"hit rate" in text and b"<= 8" in text) or b"error" in text:
        print("#", text.decode(errors="replace").strip(), flush=True)


def start_backend() -> None:
    ll.llama_log_set(quiet, None)
    ll.llama_backend_init()


@contextmanager
def load(
    path: str, *, gpu: bool, cpu_expert_layers: int = 0, pinned: bool = False, repack: bool = True
) -> Iterator[Model]:
    params = ll.llama_model_default_params()
    params.use_extra_bufts = repack
    if not gpu:
        # With no devices, a CUDA build does not lend the GPU to large batches either.
        no_devices = (ctypes.c_void_p * 1)()
        params.devices = ctypes.addressof(no_devices)
    params.n_gpu_layers = 999 if gpu else 0
    if pinned:
        params.load_mode = ll.LLAMA_LOAD_MODE_NONE
    if gpu:
        cpu_buffer_type = ll.llama_cpp._lib.ggml_backend_cpu_buffer_type
        cpu_buffer_type.restype = ctypes.c_void_p
        layers = "|".join(map(str, range(cpu_expert_layers)))
        overrides = (Override * 2)(
            Override(rf"blk\.({layers})\.ffn_.*_exps".encode(), cpu_buffer_type())
        )
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    model = ll.llama_model_load_from_file(path.encode(), params)
    if not model:
        raise SystemExit(f"llama.cpp could not load {path}")
    yield model
    ll.llama_model_free(model)


class Context:
    def __init__(
        self,
        model: Model,
        case: Case,
        ubatch: int = 512,
        cache: int = 0,
        share: float = 0,
        flash: bool = True,
        reads_ahead: bool = True,
        tokens: int | None = None,
    ):
        for name in case.among(*_LONG_PROMPTS) if reads_ahead else ():
            if (name, flash) not in _saved_kv:
                with Context(model, case, _READING_UBATCH, flash=flash, reads_ahead=False) as other:
                    _saved_kv[name, flash] = other._kv_after(_LONG_PROMPTS[name][:-_LAST_TOKENS])
        params = ll.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = tokens or case.context, BATCH, ubatch
        params.n_threads = params.n_threads_batch = case.threads
        params.moe_cache_size, params.moe_cache_cpu_share = cache, share
        params.n_outputs_max = 1
        if not flash:
            params.flash_attn_type = ll.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.vocab = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(model))
        self.on_walk, self._ubatch, self._flash = True, ubatch, flash
        self.handle = ll.llama_init_from_model(model, params)
        if not self.handle:
            raise SystemExit(f"llama.cpp could not make a context with -ub {ubatch}")

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, *_: object) -> None:
        ll.llama_free(self.handle)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        for start in range(0, len(ids), BATCH):
            part = ids[start : start + BATCH]
            tokens = (ll.llama_token * len(part))(*part)
            if ll.llama_decode(self.handle, ll.llama_batch_get_one(tokens, len(part))):
                raise SystemExit("llama_decode failed")
        return np.ctypeslib.as_array(ll.llama_get_logits_ith(self.handle, -1), (self.vocab,))

    def request(self, prompt: range, generate: int, continues: bool = False) -> tuple[float, float]:
        """Return the prefill and decode rates of one greedy request along the walk."""
        if not continues:
            self.clear()
        ids, start = wrapped(prompt), time.perf_counter()
        token = int(self.logits(ids).argmax())
        middle = time.perf_counter()
        for _ in range(generate):
            token = int(self.logits([token]).argmax())
        end = time.perf_counter()
        self.on_walk &= token == ids[-1] + 1 + generate
        return round(len(ids) / (middle - start), 2), round(generate / (end - middle), 2)

    def measure(self, workloads: Collection[str], tokens: int) -> Rates:
        """`decode` takes that many tokens, and the warm-up half as many."""
        rates: Rates = {}
        self.request(range(12000, 12000 + (512 if self._ubatch >= 512 else 256)), tokens // 2)
        if "decode" in workloads:
            rates["prefill512"], rates["decode"] = self.request(range(512), tokens)
        elif "prefill512" in workloads:
            rates["prefill512"], _ = self.request(range(512), 0)
        if "prefill8k" in workloads:
            rates["prefill8k"], _ = self.request(PROMPT_8K, 0)
        if "turn30" in workloads:
            self._after_long_prompt("turn30", 0)
            starts = range(PROMPT_8K.stop, PROMPT_8K.stop + TURNS * TURN_TOKENS, TURN_TOKENS)
            turns = (self.request(range(at, at + TURN_TOKENS), 0, True)[0] for at in starts)
            rates["turn30"] = statistics.median(turns)
        if "decode32k" in workloads:
            rates["decode32k"] = self._after_long_prompt("decode32k", STEPS_32K)
        return rates | {"on_walk": self.on_walk}

    def clear(self) -> None:
        ll.llama_memory_clear(ll.llama_get_memory(self.handle), False)

    def _kv_after(self, prompt: range) -> Any:
        self.logits(wrapped(prompt))
        kv = (ctypes.c_uint8 * ll.llama_state_seq_get_size(self.handle, 0))()
        if ll.llama_state_seq_get_data(self.handle, kv, len(kv), 0) != len(kv):
            raise SystemExit("llama.cpp could not save its KV")
        return kv

    def _after_long_prompt(self, name: str, generate: int) -> float:
        kv = _saved_kv[name, self._flash]
        self.clear()
        if not ll.llama_state_seq_set_data(self.handle, kv, len(kv), 0):
            raise SystemExit("llama.cpp could not restore its KV")
        return self.request(_LONG_PROMPTS[name][-_LAST_TOKENS:], generate, continues=True)[1]
