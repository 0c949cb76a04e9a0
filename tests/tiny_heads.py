"""Tiny models with a prediction head, which is the last layer of a longer one."""

import re
from dataclasses import dataclass, replace

import numpy as np

from tests.tiny_hybrids import is_hybrid
from tests.tiny_models import TinyModel, tiny_model
from tests.tiny_streams import GLM, QWEN

V4 = "deepseek_v4"
FAMILIES = "deepseek_v3", "deepseek_v32", "glm4_moe", "qwen3_next", "qwen3_5_moe_text"
FAMILIES += GLM, QWEN, V4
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
        config |= {
            key: config[key][:-1] for key in ("layer_types", "mlp_layer_types") if key in config
        }
        if is_hybrid(config):
            weights = {
                n.replace(prefix, "mtp.layers.0."): w for n, w in self.longer.weights.items()
            }
            weights |= {f"mtp.{_NAMES[name][0]}.weight": each for name, each in self.own.items()}
        else:
            config["num_nextn_predict_layers"] = 1
            weights = self.longer.weights | {f"{prefix}{n}.weight": w for n, w in self.own.items()}
        return replace(self.longer, config=config, weights=self._as_published(weights))

    def write_gguf(self, path):
        longer = self.longer
        tensors, centred = longer.gguf_tensors(), is_hybrid(longer.config)
        for name, values in self.own.items():
            role = f"blk.{self.layers}.nextn.{_NAMES[name][1]}.weight"
            tensors[role] = values + (centred and "norm" in name)
        if longer.config["model_type"] == QWEN:
            _copy_ending(tensors, "output_hc_", f"blk.{self.layers}.nextn.hc_head_{{}}")
        count = {f"{longer.gguf_metadata()['general.architecture']}.nextn_predict_layers": 1}
        return longer.write_gguf(path, metadata=count, tensors=tensors)

    def _as_published(self, weights):
        """Where a head has streams, those end as the longer model's do."""
        family, prefix = self.longer.config["model_type"], f"layers.{self.layers}."
        if family == GLM:
            return {n: each for n, each in weights.items() if f"{prefix}hc_" not in n}
        if family == QWEN:
            halves = np.split(weights.pop("mtp.fc.weight"), 2, axis=1)
            weights["mtp.fc_embedding.weight"], weights["mtp.fc_hidden.weight"] = halves
            _copy_ending(weights, "model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.{}")
        if family == V4:
            weights = {re.sub(f"^(model.)?{prefix}", "mtp.0.", n): w for n, w in weights.items()}
            halves = np.split(weights.pop("mtp.0.eh_proj.weight"), 2, axis=1)
            weights["mtp.0.e_proj.weight"], weights["mtp.0.h_proj.weight"] = halves
            _copy_ending(weights, "hc_head_", "mtp.0.hc_head_{}")
            _copy_ending(weights, "norm.", "mtp.0.norm.{}")
        return weights


def _copy_ending(weights, start, pattern):
    """The model's own then gets other values, so that the two cannot be confused."""
    for name in [name for name in weights if name.startswith(start)]:
        weights[pattern.format(name.removeprefix(start))] = weights[name]
        weights[name] = weights[name][::-1].copy()


def tiny_head(family, layers=2, **settings):
    if family.startswith("qwen") or family == GLM:
        settings["layer_types"] = ["linear_attention"] * (layers - 1) + ["full_attention"] * 2
    settings |= {
        GLM: {"index_topk_freq": 1, "mlp_layer_types": ["dense"] + ["sparse"] * layers},
        QWEN: {"ple_layer_ids": [1]},
        V4: {
            "layer_types": ["compressed_sparse_attention"] * layers + ["sliding_attention"],
            "compress_ratios": [4] * layers + [0],
        },
    }.get(family, {})
    longer = tiny_model(family, num_hidden_layers=layers + 1, **settings)
    rng, size = np.random.default_rng(1), longer.config["hidden_size"]
    own = {name: rng.uniform(0.5, 1.5, size) - is_hybrid(longer.config) for name in _NAMES}
    own["eh_proj"] = rng.normal(0, (2 * size) ** -0.5, (size, 2 * size))
    if family == QWEN:
        own["hnorm"] = rng.uniform(-0.5, 0.5, longer.config["hc_count"] * size)
    if family in (QWEN, V4):
        del own["shared_head.norm"]
    return TinyHead(longer, {name: values.astype(np.float32) for name, values in own.items()})
