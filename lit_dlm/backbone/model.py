"""The backbone: tokens and a layout in, hidden states out."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from lit_dlm import ranks
from lit_dlm.backbone import losses
from lit_dlm.backbone.decoders import INT8_NEEDS, Decoder, Weights, build_decoder
from lit_dlm.backbone.derived import Derived, weights_version
from lit_dlm.backbone.evaluating import Evaluating
from lit_dlm.backbone.families import adopt, context_length_of
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.linear import speed_up_linear_layers
from lit_dlm.backbone.lora import LoRA, adapters_off, add_adapters, merge_adapters
from lit_dlm.backbone.native import LogitShaping, native_forward, probe
from lit_dlm.backbone.plain import repeated_layers, separate_layers
from lit_dlm.backbone.scaling.fused_loss import Loss, Product, fused_loss
from lit_dlm.backbone.scaling.layers import Checkpointing, training_layers
from lit_dlm.backbone.scaling.matmuls import autocast_dtype
from lit_dlm.backbone.transfer import upload
from lit_dlm.errors import require
from lit_dlm_kernels import Backend, vocabulary

log = logging.getLogger(__name__)

# The decoder that this thread has passed to each backbone's `inference`.
_DECODERS: ContextVar[tuple[tuple["Backbone", Decoder], ...]] = ContextVar("decoders", default=())


class Backbone(nn.Module):
    """transformers' own causal language model, with span attention in place of its own.

    A frozen target that span attention cannot serve keeps its own forward. It reads whole documents, and cannot decode.
    """

    #: In a pass through its own forward, with padding, unless one document is longer. It is enough to hide the
    #: gathering of sharded layers, and few for attention that holds all of its scores.
    own_pass_tokens = 8192

    def __init__(
        self,
        transformer: PreTrainedModel,
        *,
        lora: LoRA | None = None,
        attention_backend: Backend = "auto",
        activation_checkpointing: Checkpointing = False,
    ) -> None:
        super().__init__()
        #: Why span attention cannot serve it, if so.
        self.obstacle = adopt(transformer)
        #: From the head's output to the model's logits, which some families scale or cap.
        self.shape_logits = probe(transformer.eval()) if self.obstacle else LogitShaping()
        # Nothing is padded here, and a pad id that also ends turns has to learn like any other token.
        transformer.get_input_embeddings().padding_idx = None
        speed_up_linear_layers(transformer)
        if lora is not None:
            add_adapters(transformer, lora)
        require(
            activation_checkpointing in (False, True, "selective"),
            f"activation_checkpointing must be false, true or selective, not {activation_checkpointing}.",
        )
        has_layers = self.obstacle or hasattr(transformer.base_model, "layers") or repeated_layers(transformer)
        require(has_layers or not activation_checkpointing, "This family has no layers for activation_checkpointing.")
        self.checkpointing = activation_checkpointing
        self.transformer = transformer.train()
        self.lora_scale = 1.0 if lora is None else lora.scale
        self.attention_backend: Backend = attention_backend
        self.context_length = context_length_of(transformer.config)
        if self.context_length < transformer.config.max_position_embeddings:
            log.warning(
                f"This model's RoPE changes beyond {self.context_length:,} tokens, so that is its context. For all of "
                "it, give rope_parameters in config_overrides, with its long_factor as the short_factor too."
            )
        self._decoders = Derived[Decoder]()
        self._evaluating = Evaluating()
        self.updates = 0
        self.may_fuse = True  # not once it is sharded, when its weights come and go

    @property
    def token_embeddings(self) -> Tensor:
        """[V, H]"""
        return self.transformer.get_input_embeddings().weight

    @property
    def embedding_scale(self) -> float:
        """What `embed` multiplies a row of `token_embeddings` by."""
        return float(getattr(self.transformer.get_input_embeddings(), "embed_scale", 1.0))

    @property
    def device(self) -> torch.device:
        return self.token_embeddings.device

    @property
    def dtype(self) -> torch.dtype:
        return self.token_embeddings.dtype

    @property
    def vocab_size(self) -> int:
        return self.transformer.get_input_embeddings().num_embeddings

    @property
    def is_frozen(self) -> bool:
        """Whether nothing of it trains but adapters."""
        return not any(weight.requires_grad for name, weight in self.named_parameters() if ".lora_" not in name)

    @property
    def is_sharded(self) -> bool:
        """Whether a pass gathers its layers, so that the ranks have to make their passes together."""
        layers = () if self.may_fuse else separate_layers(self.transformer)[:1]
        return any(isinstance(weight, DTensor) for layer in layers for weight in layer.parameters())

    def must_run(self, is_needed: bool) -> bool:
        """Whether this rank has to make a pass, if only an empty one because another rank needs one. All ranks ask."""
        return any(ranks.largest(int(is_needed))) if self.is_sharded else is_needed

    def check_token_ids(self, token_ids: Sequence[int], name: str) -> None:
        require(len(token_ids), f"{name} has no tokens.")
        require(
            min(token_ids) >= 0 and max(token_ids) < self.vocab_size,
            f"{name} has a token id outside the model's vocabulary of {self.vocab_size}.",
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        decoder = self._decoder()
        return decoder.embed(upload(token_ids, decoder.device))

    def forward(
        self, inputs: Tensor, layout: Layout, outputs: Tensor | None = None, *, layers: Sequence[int] | None = None
    ) -> Tensor:
        """Token ids [N] or embeddings [N, H] → final hidden states of the rows `outputs`, by default all.

        With `layers`, which rise and end with the last, their outputs as [n, layers, H]. The last is after the norm.
        """
        if self.obstacle:
            return native_forward(
                self.transformer,
                inputs,
                layout,
                outputs,
                layers,
                pass_tokens=self.own_pass_tokens,
                in_step=self.is_sharded,
            )
        embeddings = inputs if inputs.is_floating_point() else self.embed(inputs)
        if len(embeddings) == 0:
            # A rank with no documents still has to take part in the gradients' reduction.
            position = torch.zeros(1, dtype=torch.int64)
            return self.forward(nn.functional.pad(embeddings, (0, 0, 0, 1)), Layout.causal(position), layers=layers)[:0]
        layout = layout.to(embeddings.device, self.attention_backend)
        # A block may reach past the context's end. Those positions are never returned, but must exist.
        layout.positions = layout.positions.clamp(max=self.context_length - 1)
        outputs = None if outputs is None else upload(outputs, embeddings.device)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.expect_update()
        decoder = self._decoder()
        if not decoder.runs_modules:
            return decoder(embeddings, layout, outputs, layers)
        with training_layers(repeated_layers(self.transformer), self.checkpointing):
            return decoder(embeddings, layout, outputs, layers)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.shape_logits(self._decoder().logits(hidden))

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return losses.cross_entropy(self.logits, hidden, targets, vocab_size=self.vocab_size)

    def weighted_cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor | float) -> Loss:
        """`cross_entropy` with its weighted sum. Training on that sum makes the logits once, and not twice."""
        if not torch.is_grad_enabled():  # a decoder's own head may be faster, or the only copy
            terms = self.cross_entropy(hidden, targets)
            return Loss((upload(torch.as_tensor(weights).float(), terms.device) * terms).sum(), terms)

        def terms_of(logits: Tensor, targets: Tensor) -> Tensor:
            return vocabulary.cross_entropy(self.shape_logits(logits), targets)

        return fused_loss([self.head_product(hidden)], terms_of, upload(targets, hidden.device), weights=weights)

    def head_product(self, hidden: Tensor) -> Product:
        """`logits`, for `fused_loss`."""
        head = self.transformer.get_output_embeddings()
        return Product(hidden, head.weight, head.bias)

    def decoder(self, weights: Weights = "packed") -> Decoder:
        """The fastest that serves these weights. It is kept until they change."""
        require(self.may_fuse or weights != "int8", INT8_NEEDS)
        if weights == "plain" or not self.may_fuse or self.obstacle:
            return Decoder(self.transformer)
        backend = self.attention_backend
        return self._decoders.get(
            self.weights_version(),
            (weights, backend, autocast_dtype(self.device)),
            lambda: build_decoder(self.transformer, weights, lora_scale=self.lora_scale, backend=backend),
        )

    @contextmanager
    def inference(self, weights: Weights | Decoder = "packed") -> Iterator[None]:
        """No gradients, no dropout, and this thread's passes through the decoder."""
        # FSDP keeps the tensors into which it gathers, and writes to them again.
        with torch.inference_mode(not self.is_sharded), torch.no_grad():
            decoder = weights if isinstance(weights, Decoder) else self.decoder(weights)
            outer = _DECODERS.set(((self, decoder), *_DECODERS.get()))
            try:
                with self._evaluating(self) if decoder.runs_modules else nullcontext():
                    yield
            finally:
                _DECODERS.reset(outer)

    def adapters_off(self) -> AbstractContextManager[None]:
        """Inside it, training passes run as they did before any LoRA adapter was trained."""
        return adapters_off(self)

    def free_decoders(self) -> None:
        self._decoders.clear()

    def weights_version(self) -> int:
        """Changes when a parameter is trained, written to, replaced or moved."""
        return hash((self.updates, weights_version(self)))

    def expect_update(self) -> None:
        """Fused optimisers leave the parameters' version counters alone, so a step has to be announced."""
        self.updates += 1
        self.free_decoders()

    def plain_weights(self) -> dict[str, Tensor]:
        """The state dict under transformers' names, with any adapters merged."""
        return merge_adapters(self.transformer.state_dict(), self.lora_scale)

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Unlike `to(dtype)`, this leaves the rotary frequencies unrounded."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(dtype)

    def _decoder(self) -> Decoder:
        for backbone, decoder in () if torch.compiler.is_compiling() else _DECODERS.get():
            if backbone is self:
                return decoder
        return Decoder(self.transformer)
