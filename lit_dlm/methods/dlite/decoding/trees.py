"""A round that verifies the likeliest continuations, of the drafter and of a prompt match together."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.backbone.kv.cache import KVCache, Pass
from lit_dlm.backbone.transfer import int_tensor
from lit_dlm.engine.row import Row
from lit_dlm.engine.stepping.choosing import Chooser
from lit_dlm.engine.stepping.stopwatch import Stopwatch
from lit_dlm.engine.stepping.tree import Tree
from lit_dlm.engine.stepping.verify import NO_DRAFT
from lit_dlm.methods.dlite.decoding.chains import DraftStepper, RowState
from lit_dlm.methods.dlite.decoding.prompt_match import NO_MATCH, Match, MatchOdds, Scores
from lit_dlm.methods.dlite.decoding.tree_size import AdaptiveSize
from lit_dlm.methods.dlite.history import HistoryPlan

LEAST_BEAM = 4


@dataclass
class TreeState(RowState):
    odds: MatchOdds = field(default_factory=MatchOdds)
    #: For the row's next tokens. Each token has its own number, so a seed's answer does not depend on the trees.
    uniform: list[float] = field(default_factory=list)


class TreeStepper(DraftStepper):
    """Without `sampler.tree`, its trees are chains that `min_confidence` cuts."""

    row_state = TreeState

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.most = self.sampler.tree or self.longest
        # A tree seldom has more than half of its nodes at one depth, and each place of the beam costs logits.
        self.width = min(len(self.vocabulary), self.sampler.tree or 1, max(LEAST_BEAM, self.sampler.tree // 2))
        self.floor = math.log(self.sampler.min_confidence) if self.sampler.min_confidence else -math.inf
        self.scratch = max(self.scratch, self.most)
        self.sizes = AdaptiveSize(self.most) if self.sampler.adaptive else None

    def step(self, cache: KVCache, rows: Sequence[Row]) -> None:
        started, stopwatch = time.perf_counter(), Stopwatch(self.backbone.device)
        matches = [row.state.matches.longest(row.tokens, self.most) if row.state.matches else NO_MATCH for row in rows]
        match_chance = fmean(row.state.odds.chance(match.length) for row, match in zip(rows, matches, strict=True))
        drafts, drafting_from = self.sizes is None or self.sizes.runs_drafter(match_chance), time.perf_counter()
        grown = self.grow(rows) if drafts else [Scores() for _ in rows]
        drafting = time.perf_counter() - drafting_from
        most, trees = self._trees(rows, matches, grown)
        stopwatch.mark()
        chosen, features = self.launch(self._choose_after, Tree.lay_out(cache, trees), *self._nodes(trees, most))
        stopwatch.mark()
        committed, paths = zip(*map(Tree.follow, trees, chosen.tolist()), strict=True)
        Tree.keep(self.cache, trees, paths)
        draft_time, verify_time = stopwatch.laps()
        for index, (row, tree, tokens) in enumerate(zip(rows, trees, committed, strict=True)):
            row.count_pass("verify")
            if drafts:
                row.count_pass("draft", forward=False)
            row.state.features = features[index, paths[index][-1]]
            row.state.odds.observe(matches[index], tokens)
            del row.state.uniform[: len(tokens)]
            is_copied = not drafts or (len(tokens) > 1 and tuple(tokens[:-1]) not in grown[index])
            source = "none" if not tree.ranks else "prompt" if is_copied else "drafter"
            row.commit_round(source, max(tree.depths), tokens, draft_time=draft_time, verify_time=verify_time)
        if self.sizes is not None:
            self.sizes.observe(grown, committed, drafting, time.perf_counter() - started - drafting)

    def grow(self, rows: Sequence[Row]) -> list[Scores]:
        """The drafter's paths: its greedy chain, and the best of those that leave it once."""
        grown = []
        for levels in self.launch(self._grow, *self.draft_inputs(rows)).tolist():
            scores, paths = Scores(), [tuple[int, ...]()] * self.width
            for parents, tokens, chances in levels:
                paths = [(*paths[int(parent)], int(token)) for parent, token in zip(parents, tokens, strict=True)]
                scores |= zip(paths, chances, strict=True)
            grown.append(scores)
        return grown

    def _grow(self, features: Tensor, anchor: Tensor, history: HistoryPlan | None) -> Tensor:
        """[R, K, 3, width] the parents, tokens and scores of a beam whose first place holds the greedy chain.

        They are all in fp32, so that the host reads them at once.
        """
        hidden, head, width = self.draft_states(features, anchor, history), self.network.head, self.width
        rows, places = anchor.shape[0], torch.arange(1, width, device=anchor.device)
        state, tokens, scores = hidden.new_zeros(rows, 1, head.rank), anchor[:, None], hidden.new_zeros(rows, 1)
        levels = []
        for index in range(min(self.longest, self.most)):
            live = tokens.shape[1]
            inputs = state.flatten(0, 1), hidden[:, index].repeat_interleave(live, 0), head.embed(tokens.flatten())
            state, found = head.step(*inputs)
            chances = head.logits(found, self.frozen_head).log_softmax(-1).unflatten(0, (rows, live))
            (on_chain, its_tokens), (off_chain, their_tokens) = chances[:, 0].topk(width), chances[:, 1:].max(-1)
            if head.confidence is not None and not self.sampler.tree:
                on_chain = F.logsigmoid(head.confidence(found[:, : head.confidence.in_features]).float())
            candidates = torch.cat([scores[:, :1] + on_chain, scores[:, 1:] + off_chain], dim=1)
            kept = F.pad(1 + candidates[:, 1:].topk(width - 1).indices, (1, 0))
            parents = F.pad(places[: live - 1], (width, 0))[kept]
            tokens = self.vocabulary[torch.cat([its_tokens, their_tokens], dim=1).gather(1, kept)]
            scores = candidates.gather(1, kept)
            state = state.unflatten(0, (rows, live)).gather(1, parents[..., None].expand(-1, -1, head.rank))
            levels.append(torch.stack([parents.float(), tokens.float(), scores.float()], dim=1))
        return torch.stack(levels, dim=1)

    def _trees(self, rows: Sequence[Row], matches: list[Match], grown: list[Scores]) -> tuple[int, list[Tree]]:
        """The size to pad them to, and the trees."""
        drafted = grown if self.sizes is None else map(self.sizes.trusted, grown)
        offers = [self._offer(*found) for found in zip(rows, matches, drafted, strict=True)]
        if self.sizes is None:
            return self.most, [tree for tree, _ in offers]
        alone = [self._offer(*found, {})[1] for found in zip(rows, matches, strict=True)] if any(grown) else None
        most = self.sizes.choose([chances for _, chances in offers], alone)
        return most, [Tree(tree.row, tree.ranks, most) for tree, _ in offers]

    def _offer(self, row: Row, match: Match, drafted: Scores) -> tuple[Tree, list[float]]:
        """The row's largest tree, and what each node adds to its expected tokens."""
        scores = row.state.odds.join(match, drafted)
        likely = [path for path, score in scores.items() if score >= self.floor]
        likely.sort(key=lambda path: (-scores[path], len(path)))
        tree, chances = Tree(row, likely, self.most, may_fork=bool(self.sampler.tree)), list[float]()
        for path, size in tree.ranks.items():
            chances += [math.exp(scores[path]) / (size - len(chances))] * (size - len(chances))
        return tree, chances

    def _nodes(self, trees: Sequence[Tree], most: int) -> tuple[Tensor, Tensor, Chooser, Tensor]:
        """Padded to equal rows: the nodes' places in the pass, the drafts to steer by, the chooser and its numbers."""
        count = 1 + most if self.launch.static else max(len(tree.tokens) for tree in trees)
        outputs, drafts, uniform, first = [], [], [], 0
        for tree in trees:
            row, nodes = tree.row, [min(node, len(tree.tokens) - 1) for node in range(count)]
            while len(row.state.uniform) <= max(tree.depths):
                row.state.uniform.append(float(row.sampler.uniform([row.generator], 1)))
            outputs.append([first + node for node in nodes])
            steered = tree.tokens[1:] if row.steering else []
            drafts.append(steered + [NO_DRAFT] * (count - 1 - len(steered)))
            uniform.append([row.state.uniform[tree.depths[node]] for node in nodes])
            first += len(tree.tokens)
        chooser = self.chooser([tree.row for tree in trees])
        return int_tensor(outputs), int_tensor(drafts), chooser, torch.tensor(uniform)

    def _choose_after(
        self, inputs: Pass, outputs: Tensor, drafts: Tensor, chooser: Chooser, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The target's choice after each node, and its features [R, nodes, layers, H]."""
        features, logits = self.read(inputs, outputs)
        return Tree.choose(chooser, logits, drafts, uniform), features
