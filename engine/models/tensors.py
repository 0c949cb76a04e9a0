"""Finding a model's tensors by role in either container, and checking each."""

from collections.abc import Mapping
from functools import cached_property

from engine.checkpoint import Checkpoint
from engine.checkpoint.checkpoint import check_formats
from engine.checkpoint.exl3 import without_padding
from engine.checkpoint.shards import listing
from engine.errors import EngineError
from engine.formats import FORMATS, Format
from engine.kernels.ops import ExpertWeights
from engine.models.amx_experts import ANOTHER_MODEL, BACKWARD_MARK, PART_MARK, AmxExperts
from engine.models.scaled_tensors import BLOCKS, PACKED, ScaledTensors
from engine.models.tensor_names import SAVED_AS, SAVED_WHOLE
from engine.weights import StoredTensor, Trellis

INPUT_MULTIPLE = 32

# Old checkpoints saved this, though it follows from the configuration.
_DERIVED = ".rotary_emb.inv_freq"
# --quantize spares routers, where a small error changes the choice of experts, and the embedding,
# of which a token reads one row.
_NEVER_QUANTISED: tuple[str, ...] = ("ffn_gate_inp.weight", "token_embd.weight")
# So it does the gates and the decay of recurrent layers, which have a row or two for each head.
_NEVER_QUANTISED += tuple(
    f"{role}.weight"
    for role in ("ffn_gate_inp_shexp", "ssm_alpha", "ssm_beta", "ssm_ba", "ssm_beta_alpha")
)
_NEVER_QUANTISED += ("indexer.proj.weight",)  # which chooses keys as a router does experts
# And the few rows that weigh the residual's streams, or an indexer's tokens.
_NEVER_QUANTISED += (
    "indexer_compressor_ape.weight",
    "attn_compressor_ape.weight",
    "output_hc_fn.weight",
)
_NEVER_QUANTISED += tuple(f"hc_{a}_{b}.weight" for a in ("attn", "ffn") for b in ("fn", "inject"))
_NO_PRODUCT = "_conv1d"
# How the roles end that are bare parameters in transformers, as stacked experts are.
_BARE = ("_exps", "_fn", "_base", "_scale", "_compressor_gate", "_compressor_ape")
# Four bits in the head cost much accuracy, and save little of a large model.
_HEAD_FORMAT = FORMATS["Q8_0"]
# So they do in the gates through which every layer reads the streams.
_STREAM_GATES = ("hc_", "output_hc_", "nextn.hc_")


class Tensors:
    """Roles are like `attn_q.weight`. It keeps count, so that no tensor is silently ignored."""

    def __init__(
        self, checkpoint: Checkpoint, own_names: Mapping[str, tuple[str, ...]] = {}
    ) -> None:
        self._checkpoint, self._own_names = checkpoint, own_names
        self._stored = checkpoint.tensors
        self._unused = {
            name
            for name in self._stored
            if not name.endswith(_DERIVED) and BACKWARD_MARK not in name
        }
        used = (tensor for name, tensor in self._stored.items() if name in self._unused)
        check_formats(checkpoint.path, used)
        self._scaled = ScaledTensors(checkpoint)
        self._amx = AmxExperts(checkpoint, self._unused)

    def has(self, role: str, layer: int | None = None) -> bool:
        return self._find(self._names(role, layer)) is not None

    def take(
        self, role: str, layer: int | None, shape: tuple[int | None, ...], expert: int = 0
    ) -> StoredTensor:
        """None in `shape` stands for any size."""
        tensor = self._join(self.take_as_stored(role, layer, expert))
        if tensor.shape != shape and self._is_exl3:
            tensor = without_padding(tensor, shape)
        if len(tensor.shape) != len(shape) or not all(
            size > 0 and wanted in (None, size)
            for size, wanted in zip(tensor.shape, shape, strict=True)
        ):
            raise EngineError(
                f"{tensor.path}: tensor {tensor.name} has the shape {_shape_text(tensor.shape)}, "
                f"but the configuration calls for {_shape_text(shape)}. "
                "Check that the weights and the configuration come from the same model."
            )
        if len(shape) > 1 and _NO_PRODUCT not in role and tensor.shape[-1] % INPUT_MULTIPLE:
            raise EngineError(
                f"{tensor.path}: tensor {tensor.name} has rows of {tensor.shape[-1]} weights, "
                f"and the kernels need a multiple of {INPUT_MULTIPLE}. Use another model."
            )
        if role == "output.weight":
            return self.as_head(tensor)
        if role in _NEVER_QUANTISED and isinstance(tensor.recipe, Trellis):
            return tensor.recoded(FORMATS["BF16"])
        if len(shape) == 1 or role in _NEVER_QUANTISED or not role.endswith(".weight"):
            return tensor
        return self.as_head(tensor) if role.startswith(_STREAM_GATES) else self.quantised(tensor)

    def take_as_stored(self, role: str, layer: int | None, expert: int = 0) -> StoredTensor:
        """Unchecked, and without its scales."""
        names = self._names(role, layer, expert)
        tensor = self._find(names)
        if tensor is None:
            raise EngineError(
                f"{self._checkpoint.path} lacks the tensor {' or '.join(names)}. "
                "Download or convert the model again."
            )
        self._unused.discard(tensor.name)
        return tensor

    def quantised(self, matrix: StoredTensor) -> StoredTensor:
        """As --quantize wants it."""
        return _quantised(matrix, self._checkpoint.quantize)

    def take_row(self, role: str, layer: int, columns: int) -> StoredTensor:
        """A matrix of one row, which GGUF may hold as a vector."""
        found = self._find(self._names(role, layer))
        shape = (columns,) if found and len(found.shape) == 1 else (1, columns)
        return self.take(role, layer, shape).as_matrix()

    def as_head(self, matrix: StoredTensor) -> StoredTensor:
        """The matrix that gives the logits, which may be the embedding."""
        return _quantised(matrix, self._checkpoint.quantize and _HEAD_FORMAT)

    def experts(self, layer: int, count: int, width: int, hidden: int) -> ExpertWeights:
        if self._amx.present:
            return self._amx.layer(layer, count, width, hidden)
        fused = "ffn_gate_up_exps.weight"
        if self.has(fused, layer):
            both = self.take(fused, layer, (count, 2 * width, hidden)).unstack()
            gate = tuple(expert.rows(0, width) for expert in both)
            up = tuple(expert.rows(width, 2 * width) for expert in both)
        else:
            gate = self._projection("ffn_gate", layer, count, (width, hidden))
            up = self._projection("ffn_up", layer, count, (width, hidden))
        return ExpertWeights(gate, up, self._projection("ffn_down", layer, count, (hidden, width)))

    def ignore(self, *prefixes: str) -> None:
        """Let tensors whose names start so go unused."""
        self._unused -= {name for name in self._unused if name.startswith(prefixes)}

    def check_all_used(self) -> None:
        if surplus := [name for name in self._unused if PART_MARK in name]:
            raise EngineError(
                f"{self._stored[min(surplus)].path} has experts for which this model has no "
                f"place, such as {min(surplus)}. {ANOTHER_MODEL}"
            )
        if self._unused:
            raise EngineError(
                f"{self._checkpoint.path} has tensors for which Windlass's "
                f"{self._checkpoint.architecture} has no place: "
                f"{listing([repr(name) for name in sorted(self._unused)])}. Leaving them out would "
                "change the output. Use a standard variant of the model, with its own settings."
            )

    @cached_property
    def _is_exl3(self) -> bool:
        return any(isinstance(tensor.recipe, Trellis) for tensor in self._stored.values())

    def _find(self, names: list[str]) -> StoredTensor | None:
        for name in names:
            if tensor := self._stored.get(name) or self._stored.get(name + PACKED):
                return tensor
        return None

    def _join(self, tensor: StoredTensor) -> StoredTensor:
        """With its scales, if it has any."""
        if tensor.name.endswith(PACKED):
            tensor, used = self._scaled.nibbles(tensor)
        elif tensor.name.endswith(BLOCKS):
            tensor, used = self._scaled.blocks(tensor)
        elif tensor.format.name == "I8":
            tensor, used = self._scaled.pairs(tensor)
        elif tensor.format.name == "F8_E4M3":
            tensor, used = self._scaled.floats(tensor)
        else:
            used = (tensor.name,)
        self._unused.difference_update(used)
        return tensor

    def _projection(
        self, role: str, layer: int, count: int, shape: tuple[int, int]
    ) -> tuple[StoredTensor, ...]:
        stacked, single = f"{role}_exps.weight", f"{role}.{{e}}.weight"
        if self.has(stacked, layer) or (self._checkpoint.is_gguf and not self.has(single, layer)):
            return self.take(stacked, layer, (count, *shape)).unstack()
        experts = tuple(self.take(single, layer, shape, expert) for expert in range(count))
        for expert in experts:
            if expert.format != experts[0].format:
                raise EngineError(
                    f"{expert.path}: tensor {expert.name} is {expert.format.name}, but "
                    f"{experts[0].name} is {experts[0].format.name}. A layer's experts must "
                    "share one type. Convert the model again."
                )
        return experts

    def _names(self, role: str, layer: int | None, expert: int = 0) -> list[str]:
        if self._checkpoint.is_gguf:
            return [
                role.format(e=expert) if layer is None else f"blk.{layer}.{role.format(e=expert)}"
            ]
        stem, _, kind = role.rpartition(".")
        prefix = "" if layer is None else f"model.layers.{layer}."
        if stem in self._own_names:  # each of which may be a bare parameter
            stems = [prefix + name.format(e=expert) for name in self._own_names[stem]]
            return [f"{name}.{kind}" for name in stems] + stems
        if role in SAVED_WHOLE:
            return [prefix + SAVED_WHOLE[role]]
        stems = [prefix + name.format(e=expert) for name in SAVED_AS.get(stem, ())]
        return [f"{name}.{kind}" for name in stems] + (stems if stem.endswith(_BARE) else [])


def _quantised(matrix: StoredTensor, format: Format | None) -> StoredTensor:
    if format is None or matrix.format.quantised or matrix.shape[-1] % format.block_weights:
        return matrix
    return matrix if isinstance(matrix.recipe, Trellis) else matrix.recoded(format)


def _shape_text(shape: tuple[int | None, ...]) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"
