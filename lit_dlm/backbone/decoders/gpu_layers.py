"""The Triton decoder: a layer in nine launches, on the model's own weights. Importing this needs Triton."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_dlm.backbone.decoders.base import Decoder, Network
from lit_dlm.backbone.decoders.gpu_networks import with_16_bit_matmuls
from lit_dlm.backbone.kv.paged import PagedLayout
from lit_dlm.backbone.kv.pages import PAGE
from lit_dlm.backbone.layout import Layout
from lit_dlm_kernels.decoder import Options, argmax
from lit_dlm_kernels.decoder.attention import PagedAttention, Rows
from lit_dlm_kernels.decoder.parts import add_and_normalize
from lit_dlm_kernels.decoder.projection import Adapters, Matmuls, Projection
from lit_dlm_kernels.decoder.rotary import Rotation, rotate_and_store
from lit_dlm_kernels.decoder.tiles import MAX_TOKENS, default_key_splits


class Layer:
    """What the kernels read of one of transformers' layers."""

    def __init__(self, layer: Any, config: Any, lora_scale: float, int8: bool, options: Options) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        shared = lora_scale, int8, options
        self.qkv = _projection([attention.q_proj, attention.k_proj, attention.v_proj], *shared)
        self.out = _projection([attention.o_proj], *shared)
        self.gate_up = _projection([mlp.gate_proj, mlp.up_proj], *shared, gated=True)
        self.down = _projection([mlp.down_proj], *shared)
        self.attention_norm: Tensor = layer.input_layernorm.weight.detach()
        self.mlp_norm: Tensor = layer.post_attention_layernorm.weight.detach()
        self.head_norms = None
        if hasattr(attention, "q_norm"):
            self.head_norms = torch.stack([attention.q_norm.weight.detach(), attention.k_norm.weight.detach()])
        self.scale: float = attention.scaling
        # Qwen's layers each have their own window, Mistral's share the config's, and Llama's ignore it.
        shared_window = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
        self.window: int | None = getattr(attention, "sliding_window", shared_window)


class TritonDecoder(Decoder):
    """For a model that `gpu.is_supported`, on a GPU or, in fp16, in Triton's interpreter.

    In passes over pages of up to `MAX_TOKENS` tokens, a token's result does not depend on the rest of the pass.
    """

    runs_modules = False
    reads_pages_in_place = True

    def __init__(
        self, transformer: PreTrainedModel, *, lora_scale: float = 1.0, int8: bool = False, options: Options = Options()
    ) -> None:
        super().__init__(transformer)
        config, model = transformer.config, transformer.base_model
        self.options, self.int8, self.is_prefill = options, int8, False
        self.norm: Tensor = model.norm.weight.detach()
        self.dtype, self.device, self.eps = self.norm.dtype, self.norm.device, config.rms_norm_eps
        self.layers = [Layer(layer, config, lora_scale, int8, options) for layer in model.layers]
        self.head = _projection([transformer.get_output_embeddings()], lora_scale, int8, options)
        self.kv_shape = config.num_key_value_heads, model.layers[0].self_attn.head_dim
        self.key_splits = options.key_splits or default_key_splits(config.num_key_value_heads, self.device)
        self._frequencies = model.rotary_emb.inv_freq.to(self.device, torch.float32)
        self._rotary_scale = model.rotary_emb.attention_scaling
        self._query_scaling = None
        if config.model_type == "ministral3":
            rope = config.rope_parameters
            self._query_scaling = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]

    def __call__(self, hidden: Tensor, layout: Layout, outputs: Tensor | None, layers: Sequence[int] | None) -> Tensor:
        is_narrow = len(hidden) <= MAX_TOKENS and not self.is_prefill
        matmuls: Matmuls = "cublas_blocks" if self.is_prefill else self._matmuls(is_narrow)
        wanted, tapped, parts = slice(None) if outputs is None else outputs, [], None
        with self._launching():
            attention = _Attention(self, layout, self.key_splits if is_narrow else 1)
            residual = hidden.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for index, layer in enumerate(self.layers):
                normed = self._add_and_normalize(residual, parts, layer.attention_norm)
                if index - 1 in (layers or ())[:-1]:
                    tapped.append(residual[wanted].to(self.dtype))
                attended = attention(index, layer, layer.qkv.parts(normed, matmuls))
                normed = self._add_and_normalize(residual, layer.out.parts(attended, matmuls), layer.mlp_norm)
                parts = layer.down.parts(layer.gate_up(normed, matmuls, self.dtype), matmuls)
            normed = self._add_and_normalize(residual, parts, self.norm)[wanted]
            return normed if layers is None else torch.stack([*tapped, normed], dim=1)

    def logits(self, hidden: Tensor) -> Tensor:
        """A row has the same bits among any number of rows."""
        shape = *hidden.shape[:-1], *self.head.matrices.shape.outputs
        if not hidden.numel():
            return hidden.new_empty(shape, dtype=torch.float32)
        with self._launching():
            rows = hidden.reshape(-1, hidden.shape[-1]).to(self.dtype)
            return self.head(rows, self._matmuls(), torch.float32).view(shape)

    def most_likely(self, logits: Tensor, banned: int) -> tuple[Tensor, Tensor]:
        with self._launching():
            return argmax.most_likely(logits, banned, self.options)

    def for_prefill(self) -> "TritonDecoder":
        """The same weights, in matmuls of one shape and without key splits, however a prompt is cut into passes."""
        variant = copy.copy(self)
        variant.is_prefill = True
        return variant

    def speed_up(self, network: Network) -> Network:
        return with_16_bit_matmuls(network, self.dtype, self._matmuls(), self.options)

    def rotation(self, positions: Tensor) -> Rotation:
        angles, query_scales = positions[:, None] * self._frequencies, None
        if self._query_scaling is not None:
            beta, first_length = self._query_scaling
            query_scales = 1 + beta * (positions // first_length).float().log1p()
        return Rotation(angles.cos(), angles.sin(), self._rotary_scale, query_scales)

    def _matmuls(self, prefer_triton: bool = True) -> Matmuls:
        return "triton" if prefer_triton and self.options.triton_matmuls else "cublas"

    def _add_and_normalize(self, residual: Tensor, parts: Tensor | None, weight: Tensor) -> Tensor:
        return add_and_normalize(residual, parts, weight, self.eps, self.dtype, self.options)

    @contextmanager
    def _launching(self) -> Iterator[None]:
        """Triton launches on the current device, whichever its arguments are on."""
        with torch.cuda.device_of(self.norm), torch.autocast(self.device.type, enabled=False):
            yield


class _Attention:
    """From a layer's QKV projection to its attention output, with what the layers of one pass share."""

    def __init__(self, decoder: TritonDecoder, layout: Layout, key_splits: int) -> None:
        self.decoder, self.layout, self.key_splits = decoder, layout, key_splits
        self.rotation = decoder.rotation(layout.positions)
        self._ranges: dict[int | None, Tensor] = {}
        self._paged: PagedAttention | None = None

    def __call__(self, index: int, layer: Layer, parts: Tensor) -> Tensor:
        """[splits, N, (H + 2 Hkv) D] → [N, H · D]"""
        layout, decoder, tokens = self.layout, self.decoder, parts.shape[1]
        if not isinstance(layout, PagedLayout):
            kv_heads, size = decoder.kv_shape
            k, v = (decoder.norm.new_empty(kv_heads, tokens, size) for _ in "kv")
            q = self._rotate_and_store(layer, parts, k, v, torch.arange(tokens, device=parts.device))
            k, v = k.transpose(0, 1), v.transpose(0, 1)
            return layout.attend(q, k, v, layer=index, scale=layer.scale, window=layer.window).flatten(1)
        keys, values = layout.pool.storage(index, decoder.norm.new_empty(0, *decoder.kv_shape))
        q = self._rotate_and_store(layer, parts, keys, values, layout.places)
        if self._paged is None:
            rows = Rows(layout.table, layout.row_starts, layout.width, PAGE)
            self._paged = PagedAttention(rows, q, self.key_splits, decoder.options)
        if layer.window not in self._ranges:
            self._ranges[layer.window] = layout.windowed(layer.window)
        return self._paged(q, keys, values, self._ranges[layer.window], layer.scale).flatten(1)

    def _rotate_and_store(self, layer: Layer, parts: Tensor, keys: Tensor, values: Tensor, places: Tensor) -> Tensor:
        eps, options = self.decoder.eps, self.decoder.options
        return rotate_and_store(parts, self.rotation, layer.head_norms, eps, keys, values, places, options)


def _projection(
    linears: Sequence[Any], lora_scale: float, int8: bool, options: Options, gated: bool = False
) -> Projection:
    """From `nn.Linear` layers, or from peft's wrappers around them."""
    bases = [getattr(linear, "base_layer", linear) for linear in linears]
    weights, adapters = [base.weight.detach() for base in bases], None
    if any(hasattr(linear, "lora_A") for linear in linears):
        downs = [linear.lora_A["default"].weight.detach().to(weights[0].dtype) for linear in linears]
        ups = [linear.lora_B["default"].weight.detach().to(weights[0].dtype) for linear in linears]
        adapters = Adapters(downs, ups, lora_scale)
    bias = None if bases[0].bias is None else torch.cat([base.bias.detach() for base in bases])
    return Projection(weights, options, bias=bias, adapters=adapters, gated=gated, int8=int8)
