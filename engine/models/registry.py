"""Which family builds which architecture."""

from collections.abc import Callable

from engine.checkpoint import Checkpoint
from engine.errors import EngineError
from engine.layers.decoder import Decoder
from engine.models import (
    deepseek,
    deepseek_v4,
    deepseek_v32,
    gemma4,
    glm4_moe,
    glm5_next,
    gpt_oss,
    granite,
    llama,
    minimax_m2,
    qwen3,
    qwen3_next,
    qwen3_vl,
    qwen4_exp,
)

# By config.json's model_type or GGUF's general.architecture.
FAMILIES: dict[str, Callable[[Checkpoint], Decoder]] = {
    "deepseek2": deepseek.build,
    "deepseek32": deepseek_v32.build,
    "deepseek4": deepseek_v4.build,
    "deepseek_v2": deepseek.build,
    "deepseek_v3": deepseek.build,
    "deepseek_v32": deepseek_v32.build,
    "deepseek_v4": deepseek_v4.build,
    "gemma4": gemma4.build,
    "gemma4_text": gemma4.build,
    "glm-dsa": deepseek_v32.build_glm,
    "glm_moe_dsa": deepseek_v32.build_glm,
    "glm4_moe": glm4_moe.build,
    "glm4moe": glm4_moe.build,
    "gpt-oss": gpt_oss.build,
    "gpt_oss": gpt_oss.build,
    "glm5_next": glm5_next.build,
    "glm5_next_text": glm5_next.build,
    "glm5-next": glm5_next.build,
    "granite": granite.build,
    "granitemoe": granite.build,
    "kimi_k2": deepseek.build,
    "kimi_k25": deepseek.build_language_model,
    "llama": llama.build,
    "minimax_m2": minimax_m2.build,
    "minimax-m2": minimax_m2.build,
    "mistral": llama.build,
    "mixtral": llama.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3.build,
    "qwen3_vl": qwen3_vl.build,
    "qwen3_vl_moe": qwen3_vl.build,
    "qwen3moe": qwen3.build,
    "qwen3vl": qwen3_vl.build,
    "qwen3vlmoe": qwen3_vl.build,
    "qwen3_next": qwen3_next.build,
    "qwen3next": qwen3_next.build,
    "qwen3_5": qwen3_next.build_with_tower,
    "qwen3_5_text": qwen3_next.build_with_tower,
    "qwen3_5_moe": qwen3_next.build_with_tower,
    "qwen3_5_moe_text": qwen3_next.build_with_tower,
    "qwen35": qwen3_next.build_with_tower,
    "qwen35moe": qwen3_next.build_with_tower,
    "qwen4_exp": qwen4_exp.build,
    "qwen4_exp_text": qwen4_exp.build,
    "qwen4exp": qwen4_exp.build,
}


def check_architecture(architecture: str, model: str) -> None:
    if architecture not in FAMILIES:
        raise EngineError(
            f"{model} has the architecture {architecture!r}, which is not supported. "
            f"Use a model of one of these: {', '.join(FAMILIES)}."
        )


def build_decoder(checkpoint: Checkpoint) -> Decoder:
    """Check every tensor and setting against the architecture. No weights are loaded."""
    check_architecture(checkpoint.architecture, str(checkpoint.path))
    return FAMILIES[checkpoint.architecture](checkpoint)
