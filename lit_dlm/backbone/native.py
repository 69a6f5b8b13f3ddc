"""Reading a frozen model through transformers' own forward, where span attention cannot serve it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from lit_dlm import ranks
from lit_dlm.backbone.families import layers_in_fp32, unreadable
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.transfer import upload
from lit_dlm.errors import require


@dataclass(frozen=True)
class LogitShaping:
    """What a model does to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()


def native_forward(
    transformer: PreTrainedModel,
    inputs: Tensor,
    layout: Layout,
    outputs: Tensor | None,
    layers: Sequence[int] | None,
    *,
    pass_tokens: int,
    in_step: bool,
) -> Tensor:
    """As `Backbone.forward`. Each document is a row of its own, since no mask holds back a recurrent state.

    With `in_step`, all ranks call this, and make as many passes as the one that needs the most.
    """
    lengths, table = _document_lengths(layout), transformer.get_input_embeddings().weight
    documents, passes = upload(inputs, table.device).split(lengths) if lengths else (), _passes(lengths, pass_tokens)
    inner, outputs = (layers or ())[:-1], torch.arange(len(inputs)) if outputs is None else outputs.cpu()
    document = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int64))[outputs]
    position = layout.positions.cpu()[outputs]
    filler = inputs.new_zeros(1, 1, *inputs.shape[1:], device=table.device)
    for _ in range(ranks.largest(len(passes))[0] - len(passes) if in_step else 0):
        _states(transformer, filler, (), ())
    states = table.new_empty(len(outputs), len(inner) + 1, table.shape[1])
    for members in passes:
        row = torch.full((len(lengths),), -1).index_copy(0, torch.tensor(members), torch.arange(len(members)))[document]
        wanted = (row >= 0).nonzero()[:, 0]
        place, *cells = (upload(x, table.device) for x in (wanted, row[wanted], position[wanted]))
        # Padded at the end, where a causal model does not look.
        padded = pad_sequence([documents[index] for index in members], batch_first=True)
        for layer, found in enumerate(_states(transformer, padded, inner, tuple(cells))):
            states[place, layer] = found.to(states.dtype)
    return states[:, 0] if layers is None else states


@torch.no_grad()
def probe(transformer: PreTrainedModel) -> LogitShaping:
    """Refuse a model whose states cannot be read, and measure its shaping, which every family names differently."""
    config, head = transformer.config, transformer.get_output_embeddings()
    if getattr(head, "bias", None) is not None:
        raise unreadable(config, "its head has a bias")
    token_ids, layers, seen = torch.arange(3, 7, device=transformer.device)[None], transformer.base_model.layers, []
    ramp = torch.linspace(-200, 200, len(head.weight), dtype=torch.float64, device=transformer.device)
    ramp[:2] = torch.tensor([2.0**-20, 2.0**40])  # for the slope at 0, and for the limit

    def in_place_of_logits(_: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        seen.append(inputs[0])
        return ramp.expand_as(logits).clone()

    with _tapping([*layers, transformer.base_model]) as states, layers_in_fp32(transformer):  # noqa: SIM117
        with head.register_forward_hook(in_place_of_logits):
            shaped = transformer(token_ids, use_cache=False).logits[0, -1].double()
    if [x.shape for x in states] != [(*token_ids.shape, config.hidden_size)] * (config.num_hidden_layers + 1):
        raise unreadable(config, "its layers do not each pass on one state for a token")
    slope, limit = (float(f"{value:.7g}") for value in (shaped[0] / ramp[0], shaped[1]))
    shaping = LogitShaping(slope, limit if limit < slope * ramp[1] / 2 else None)
    if not (seen and seen[0].equal(states[-1]) and shaping(ramp).allclose(shaped, rtol=1e-5, atol=1e-6)):
        raise unreadable(config, "its logits are not its head's on its last state, scaled or capped")
    return shaping


def _document_lengths(layout: Layout) -> list[int]:
    positions = layout.positions.cpu()
    follows = (positions == 0) | (positions == torch.cat([positions.new_full((1,), -1), positions])[:-1] + 1)
    require(
        follows.all() and layout.ranges.cpu().equal(Layout.causal(positions).ranges),
        "This model runs through transformers' own forward, which takes only Layout.causal of whole documents.",
    )
    return torch.cat([(positions == 0).nonzero()[:, 0], torch.tensor([len(positions)])]).diff().tolist()


def _passes(lengths: list[int], most_tokens: int) -> list[list[int]]:
    """The documents of each. Those of like length go together."""
    passes: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not passes or (len(passes[-1]) + 1) * lengths[passes[-1][0]] > most_tokens:
            passes.append([])
        passes[-1].append(index)
    return passes


def _states(
    transformer: PreTrainedModel, rows: Tensor, inner: Sequence[int], cells: tuple[Tensor, ...]
) -> list[Tensor]:
    model = transformer.base_model
    with _tapping([*(model.layers[layer] for layer in inner), model], cells) as states:
        model(**{"inputs_embeds" if rows.is_floating_point() else "input_ids": rows}, use_cache=False)
    return states


@contextmanager
def _tapping(modules: Sequence[nn.Module], cells: tuple[Tensor, ...] = ()) -> Iterator[list[Tensor]]:
    """Their outputs at `cells`, in the order in which they end. `output_hidden_states` would keep all of all layers."""
    states: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        states.append((output if isinstance(output, Tensor) else output[0])[cells])

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(keep))
        yield states
