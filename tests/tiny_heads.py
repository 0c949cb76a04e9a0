"""Tiny models with a prediction head, which is the last layer of a longer one."""

from dataclasses import dataclass, replace

import numpy as np

from tests.tiny_hybrids import is_hybrid
from tests.tiny_models import TinyModel, tiny_model

FAMILIES = "deepseek_v3", "deepseek_v32", "glm4_moe", "qwen3_next", "qwen3_5_moe_text"
# By DeepSeek's names: Qwen's, and GGUF's.
_NAMES = {
    "enorm": ("pre_fc_norm_embedding", "enorm"),
    "hnorm": ("pre_fc_norm_hidden", "hnorm"),
    "shared_head.norm": ("norm", "shared_head_norm"),
    "eh_proj": ("fc", "eh_proj"),
}


@dataclass
class TinyHead:
    longer: TinyModel
    own: dict  # the head's weights outside its block

    @property
    def layers(self):
        return self.longer.config["num_hidden_layers"] - 1

    @property
    def model(self):
        """As it is saved in safetensors."""
        config, prefix = dict(self.longer.config), f"model.layers.{self.layers}."
        config["num_hidden_layers"] = self.layers
        if is_hybrid(config):
            config["layer_types"] = config["layer_types"][:-1]
            weights = {
                n.replace(prefix, "mtp.layers.0."): w for n, w in self.longer.weights.items()
            }
            weights |= {f"mtp.{_NAMES[name][0]}.weight": each for name, each in self.own.items()}
        else:
            config["num_nextn_predict_layers"] = 1
            weights = self.longer.weights | {f"{prefix}{n}.weight": w for n, w in self.own.items()}
        return replace(self.longer, config=config, weights=weights)

    def write_gguf(self, path):
        longer = self.longer
        tensors, centred = longer.gguf_tensors(), is_hybrid(longer.config)
        for name, values in self.own.items():
            role = f"blk.{self.layers}.nextn.{_NAMES[name][1]}.weight"
            tensors[role] = values + (centred and "norm" in name)
        count = {f"{longer.gguf_metadata()['general.architecture']}.nextn_predict_layers": 1}
        return longer.write_gguf(path, metadata=count, tensors=tensors)


def tiny_head(family, layers=2, **settings):
    if family.startswith("qwen"):
        settings["layer_types"] = ["linear_attention"] * (layers - 1) + ["full_attention"] * 2
    longer = tiny_model(family, num_hidden_layers=layers + 1, **settings)
    rng, size = np.random.default_rng(1), longer.config["hidden_size"]
    own = {name: rng.uniform(0.5, 1.5, size) - is_hybrid(longer.config) for name in _NAMES}
    own["eh_proj"] = rng.normal(0, (2 * size) ** -0.5, (size, 2 * size))
    return TinyHead(longer, {name: values.astype(np.float32) for name, values in own.items()})
