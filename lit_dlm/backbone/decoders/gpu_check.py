"""A trial run of the Triton decoder against transformers' own layer.

Rounding errors grow with depth, and by how much depends on the weights. So only the first layer is compared, which
launches every kernel in the shapes that the others use. The bound is set by the plain path's own error against fp32.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.backbone.decoders.base import Decoder
from lit_dlm.backbone.decoders.gpu_layers import TritonDecoder
from lit_dlm.backbone.kv.cache import Segment, lay_out_segments
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.kv.pages import PagePool, pages_for
from lit_dlm.backbone.layout import Layout
from lit_dlm_kernels.decoder.projection import round_to_int8

# The tokens that each pass adds to two rows: a prefill, then the smallest and the largest tile of tokens.
PASSES = ((70, 5), (1, 3), (62, 8))
MARGIN = 4  # times the plain path's error
HEAD_ROWS = 256  # at each end of the vocabulary


@torch.inference_mode()
def check_decoder(decoder: TritonDecoder) -> None:
    """Raise an error that says what is off, if the decoder or its prefill variant is."""
    lengths = [sum(counts) for counts in zip(*PASSES, strict=True)]
    vocab_size = decoder.transformer.get_input_embeddings().num_embeddings
    token_ids = torch.randint(vocab_size, (sum(lengths),), generator=torch.Generator().manual_seed(0), device="cpu")
    with torch.autocast(decoder.device.type, enabled=False):
        embeddings = decoder.embed(token_ids.to(decoder.device))
        hidden = _first_layer_over_pages(decoder, embeddings.split(lengths))
        positions = torch.cat([torch.arange(length) for length in lengths])
        _compare("The first layer's output", hidden, *_first_layer_of_transformers(decoder, embeddings, positions))
        _check_head(decoder, hidden[-4:])


def _first_layer_over_pages(decoder: TritonDecoder, texts: tuple[Tensor, ...]) -> Tensor:
    shallow = copy.copy(decoder)
    shallow.layers = decoder.layers[:1]
    cache = PagedCache(PagePool(sum(pages_for(len(text)) for text in texts)), slots=len(texts))
    results: list[list[Tensor]] = [[] for _ in texts]
    for number, counts in enumerate(PASSES):
        starts = [sum(map(len, row)) for row in results]
        segments = [Segment.block_causal(slot, starts[slot], [0] * count) for slot, count in enumerate(counts)]
        layout = lay_out_segments(cache, segments).layout.to(decoder.device, "auto")
        inputs = torch.cat([text[start:][:count] for text, start, count in zip(texts, starts, counts, strict=True)])
        hidden = (shallow if number else shallow.for_prefill())(inputs, layout, None, None)
        for row, part in zip(results, hidden.split(list(counts)), strict=True):
            row.append(part)
    return torch.cat([part for row in results for part in row])


def _first_layer_of_transformers(decoder: TritonDecoder, embeddings: Tensor, positions: Tensor) -> list[Tensor]:
    """With the final norm, in the model's dtype and in fp32."""
    model: Any = decoder.transformer.base_model
    layer, norm, results = copy.deepcopy(model.layers[0]).eval(), copy.deepcopy(model.norm), []
    layout = Layout.causal(positions).to(decoder.device, "reference")
    for dtype in (decoder.dtype, torch.float32):
        layer, norm, hidden = layer.to(dtype), norm.to(dtype), embeddings.to(dtype)[None]
        if decoder.int8:
            for name, weight in model.layers[0].named_parameters():
                if weight.ndim == 2 and ".lora_" not in name:
                    layer.get_parameter(name).copy_(_rounded(weight))
        ids = layout.positions[None]
        rotary = model.rotary_emb(hidden, ids)
        hidden = layer(hidden, position_embeddings=rotary, position_ids=ids, attention_mask=None, span_layout=layout)
        results.append(norm(hidden)[0])
    return results


def _check_head(decoder: TritonDecoder, hidden: Tensor) -> None:
    logits, weight = decoder.logits(hidden), decoder.transformer.get_output_embeddings().weight
    ends = torch.cat([weight[:HEAD_ROWS], weight[-HEAD_ROWS:]])
    exact = _rounded(ends) if decoder.int8 else ends.float()
    ours = torch.cat([logits[:, :HEAD_ROWS], logits[:, -HEAD_ROWS:]], dim=1)
    _compare("The head's output", ours, F.linear(hidden, exact.to(hidden.dtype)), F.linear(hidden.float(), exact))

    banned = int(logits[0].argmax())
    tokens, confidences = decoder.most_likely(logits, banned)
    wanted_tokens, wanted_confidences = Decoder.most_likely(decoder, logits, banned)
    if not (torch.equal(tokens, wanted_tokens) and torch.allclose(confidences, wanted_confidences, rtol=1e-3)):
        raise ArithmeticError("The most likely tokens or their probabilities are wrong.")


def _rounded(weight: Tensor) -> Tensor:
    integers, scales = round_to_int8(weight)
    return integers * scales[:, None]


def _compare(name: str, ours: Tensor, plain: Tensor, exact: Tensor) -> None:
    def worst_error(rows: Tensor) -> float:
        return ((rows.float() - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-20)).max().item()

    error, usual = worst_error(ours), worst_error(plain)
    if not error <= MARGIN * usual + torch.finfo(plain.dtype).eps:  # Written so that NaN fails.
        raise ArithmeticError(f"{name} is off by {error:.1e} of its length, and the plain path's by {usual:.1e}.")
