"""The interface of a decoder, and its plain body."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.plain import plain_forward

Network = TypeVar("Network", bound=nn.Module)


class Decoder:
    """Runs a transformer whose weights stay as they are. This one uses transformers' layers, and so serves any family.

    Several threads may call a decoder at once. It never changes a parameter of the model.
    """

    #: Whether transformers' modules run, which then have to be in evaluation mode.
    runs_modules = True
    #: Whether attention costs only the keys in use, however wide a pass's table of pages is padded.
    reads_pages_in_place = False

    def __init__(self, transformer: PreTrainedModel) -> None:
        self.transformer = transformer
        self.device: torch.device = transformer.get_input_embeddings().weight.device

    def embed(self, token_ids: Tensor) -> Tensor:
        """[N] → [N, H], in the backbone's dtype."""
        return self.transformer.get_input_embeddings()(token_ids)

    def __call__(self, hidden: Tensor, layout: Layout, outputs: Tensor | None, layers: Sequence[int] | None) -> Tensor:
        """As `Backbone.forward`, from embeddings, with everything on their device."""
        return plain_forward(self.transformer, hidden, layout, outputs, layers)

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., H] → [..., V] in fp32."""
        return self.transformer.get_output_embeddings()(hidden).float()

    def most_likely(self, logits: Tensor, banned: int) -> tuple[Tensor, Tensor]:
        """[n, V] → each row's first argmax and its probability, without the token `banned`. It may change `logits`."""
        logits[:, banned] = -torch.inf
        tokens = logits.argmax(-1)
        return tokens, logits.softmax(-1).gather(-1, tokens[:, None])[:, 0]

    def for_prefill(self) -> "Decoder":
        """The decoder of the passes that read prompts."""
        return self

    def speed_up(self, network: Network) -> Network:
        """A method's own fp32 network, or a copy that shares its weights but multiplies as this decoder does."""
        return network
