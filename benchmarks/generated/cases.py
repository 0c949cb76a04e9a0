"""Real models' sizes and quant types."""

from dataclasses import dataclass
from typing import NamedTuple

from gguf import GGMLQuantizationType as Q


@dataclass(frozen=True)
class Case:
    arch: str
    layers: int
    hidden: int
    heads: int
    vocab: int
    experts: int
    expert_ff: int
    dense_type: Q
    gate_up_type: Q
    down_types: tuple[Q, ...]  # cycled over the layers
    top_k: int = 8
    head: bool = False  # whether a prediction head follows the layers
    selected: int = 2048  # the keys that an indexer keeps


CASES = {
    # The whole of granite-3.1-1b-a400m, Q4_K_M.
    "granite": Case("granitemoe", 24, 1024, 16, 49155, 32, 512, Q.Q4_K, Q.Q4_K, (Q.Q6_K, Q.Q4_K)),
    "granite-q8": Case("granitemoe", 24, 1024, 16, 49155, 32, 512, Q.Q8_0, Q.Q8_0, (Q.Q8_0,)),
    "granite-bf16": Case("granitemoe", 24, 1024, 16, 49155, 32, 512, Q.BF16, Q.BF16, (Q.BF16,)),
    # The whole of Qwen3-30B-A3B, Q4_K_M.
    "qwen3-30b": Case("qwen3moe", 48, 2048, 32, 151936, 128, 768, Q.Q4_K, Q.Q4_K, (Q.Q6_K, Q.Q4_K)),
    # The whole text part of Qwen3.5-35B-A3B, with the same mix of types.
    "qwen35-35b": Case(
        "qwen35moe", 40, 2048, 16, 248320, 256, 512, Q.Q4_K, Q.Q4_K, (Q.Q6_K, Q.Q4_K)
    ),
    # The whole of gpt-oss-20b, and a third of the layers of gpt-oss-120b.
    "gpt-oss-20b": Case("gpt-oss", 24, 2880, 64, 201088, 32, 2880, Q.Q8_0, Q.MXFP4, (Q.MXFP4,), 4),
    "gpt-oss-120b": Case(
        "gpt-oss", 12, 2880, 64, 201088, 128, 2880, Q.Q8_0, Q.MXFP4, (Q.MXFP4,), 4
    ),
    # The whole text part of Gemma 4 26B-A4B, Q4_K_M. Its down matrices are too narrow for K-quants.
    "gemma4-26b": Case("gemma4", 30, 2816, 16, 262144, 128, 704, Q.Q4_K, Q.Q4_K, (Q.Q8_0, Q.Q5_0)),
    # A third of the layers of a qwen4_exp, and as much of its n-gram table. The sizes that
    # transformers gives no default for are estimates.
    "qwen4-exp": Case("qwen4exp", 16, 2560, 24, 248320, 512, 640, Q.Q8_0, Q.Q4_K, (Q.Q5_0,), 10),
    # One dense and seven MoE layers of glm5_next.
    "glm5-next": Case("glm5-next", 8, 4096, 64, 154880, 288, 2048, Q.Q8_0, Q.Q4_K, (Q.Q4_K,)),
    # One dense and nine MoE layers of GLM-4.6, and ten layers of MiniMax-M2, Q4_K_M.
    "glm4-moe": Case("glm4moe", 10, 5120, 96, 151552, 160, 1536, Q.Q4_K, Q.Q4_K, (Q.Q6_K, Q.Q4_K)),
    "minimax-m2": Case(
        "minimax-m2", 10, 3072, 48, 200064, 256, 1536, Q.Q4_K, Q.Q4_K, (Q.Q6_K, Q.Q4_K)
    ),
    # One dense and twelve MoE layers of DeepSeek-R1, UD-IQ1_S.
    "r1-iq1": Case(
        "deepseek2",
        13,
        7168,
        128,
        129280,
        256,
        2048,
        Q.Q4_K,
        Q.IQ1_S,
        (Q.IQ2_XXS, Q.IQ1_S, Q.IQ1_S, Q.IQ1_S),
    ),
    # One dense and four MoE layers of Kimi-K2-Thinking: 4-bit experts in groups of 32.
    "kimi-int4": Case("deepseek2", 5, 7168, 64, 163840, 384, 2048, Q.Q8_0, Q.Q4_0, (Q.Q4_0,)),
    # One dense and four MoE layers of DeepSeek V3.2, and of GLM-5.2, whose last two share keys.
    "v32": Case("deepseek32", 5, 7168, 128, 129280, 256, 2048, Q.Q4_K, Q.Q4_K, (Q.Q4_K,)),
    "glm5": Case("glm-dsa", 5, 6144, 64, 154880, 256, 2048, Q.Q4_K, Q.Q4_K, (Q.Q4_K,)),
    # Eight layers of DeepSeek V4 Flash, in the types that llama.cpp's converter gives it.
    "v4": Case(
        "deepseek4", 8, 4096, 64, 129280, 256, 2048, Q.Q8_0, Q.MXFP4, (Q.MXFP4,), 6, selected=512
    ),
}


class Latent(NamedTuple):
    bottleneck: int = 1536
    plain: int = 128
    value: int = 128
    dense_ff: int = 18432
    index_heads: int = 0
    selecting_layers: int = 99


LATENTS = {
    "deepseek2": Latent(),
    "deepseek32": Latent(index_heads=64),
    "glm-dsa": Latent(2048, 192, 256, 12288, index_heads=32, selecting_layers=3),
}


def ngram_head_rows(case: Case) -> int:
    """20 million at full size."""
    return 20_000_000 * case.layers * case.experts // (48 * 512)


def v4_groups(case: Case) -> list[int]:
    return [128 if layer % 2 else 4 if layer else 0 for layer in range(case.layers)]


def gemma_slides(case: Case) -> list[bool]:
    return [layer % 6 != 5 and layer != case.layers - 1 for layer in range(case.layers)]
