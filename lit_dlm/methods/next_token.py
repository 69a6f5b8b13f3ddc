"""Scoring by the chain rule, for every method whose model is autoregressive."""

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.model import Backbone
from lit_dlm.data.batching.batch import Documents


def next_token_log_likelihoods(backbone: Backbone, context: list[int], continuations: list[list[int]]) -> Tensor:
    """log p(continuation | context) for each continuation, in one pass that reads the context once."""
    branches = [[context[-1], *continuation[:-1]] for continuation in continuations]
    tails = Documents.from_lists(branches, [[False] * len(branch) for branch in branches])
    shared = len(context) - 1
    index = shared + torch.arange(len(tails.token_ids))
    fork = torch.full_like(index, shared)
    ranges = torch.stack([torch.zeros_like(index), fork, index - tails.positions, index + 1], dim=-1)
    layout = Layout.concatenate(Layout.causal(torch.arange(shared)), Layout(fork + tails.positions, ranges, fork))
    token_ids = torch.cat([torch.tensor(context)[:-1], tails.token_ids])
    targets = torch.tensor([token for continuation in continuations for token in continuation])
    losses = backbone.cross_entropy(backbone(token_ids, layout, index), targets)
    return -torch.stack([part.sum() for part in losses.split(tails.lengths.tolist())])
