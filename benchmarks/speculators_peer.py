"""τ with speculators' own PyTorch model as the drafter, against ours. After `make peers`:

python -m benchmarks.speculators_peer EXPORT PROMPTS [--limit 30], where EXPORT was made with `--layout speculators`.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

import lit_dlm

#: speculators pins older releases of our libraries, so it is kept out of the environment's own packages.
PEERS = Path(sys.prefix) / "peers"


def import_speculators() -> Any:
    if str(PEERS) not in sys.path:
        sys.path.append(str(PEERS))
    import speculators

    return speculators


class Peer:
    """speculators' drafter and transformers' target. Nothing of lit-dlm takes part."""

    def __init__(self, folder: str | Path) -> None:
        package = import_speculators()
        config = package.SpeculatorModelConfig.from_pretrained(str(folder))
        config.transformer_layer_config._attn_implementation = "eager"
        self.drafter = package.SpeculatorModel.from_pretrained(str(folder), config=config).float().eval()
        name = config.speculators_config.verifier.name_or_path
        self.target = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    @torch.no_grad()
    def read(self, token_ids: list[int], cache: DynamicCache | None = None) -> tuple[Tensor, Tensor]:
        """The target's taps [N, taps · H] and logits."""
        output = self.target(torch.tensor([token_ids]), past_key_values=cache, output_hidden_states=True)
        return torch.cat(
            [output.hidden_states[layer][0] for layer in self.drafter.target_layer_ids], -1
        ), output.logits[0]

    @torch.no_grad()
    def draft(self, taps: Tensor, anchor: int, forced: list[int] | None = None) -> tuple[list[int], Tensor]:
        """Greedy tokens and their logits [K, V′], from the taps before the anchor, or after `forced` tokens."""
        model, place, length = self.drafter, len(taps), len(taps) + 1 + self.drafter.block_size
        # Its only forward pass is training's, which wants room for the labels after the one anchor.
        is_anchor = (torch.arange(length) == place).long()[None]
        padded = torch.nn.functional.pad(taps, (0, 0, 0, length - place))[None]
        unused = torch.zeros(1, length, model.hidden_size)
        found = model._backbone_forward(padded, is_anchor * anchor, is_anchor, unused, 0 * is_anchor, max_anchors=1)
        hidden, logits = (x[0, int(not model.config.sample_from_anchor) :] for x in found[:2])
        tokens = [anchor]
        for index in range(len(logits)):
            if markov := getattr(model, "markov_head", None):
                previous = torch.tensor([[tokens[-1] if forced is None else [anchor, *forced][index]]])
                logits[index] += markov.block_bias(prev_token_ids=previous, hidden_states=hidden[None, None, index])[
                    0, 0
                ]
            best = int(logits[index].argmax())
            tokens.append(best if model.d2t is None else best + int(model.d2t[best]))
        return tokens[1:], logits

    def decode(self, prompt: list[int], most: int, stops: list[int]) -> tuple[list[int], int]:
        """The greedy answer, and how many verifications it took."""
        cache, rounds = DynamicCache(), 0
        taps, logits = self.read(prompt, cache)
        answer = [int(logits[-1].argmax())]
        while len(answer) < most and not set(answer) & set(stops):
            drafts, _ = self.draft(taps, answer[-1])
            new_taps, logits = self.read([answer[-1], *drafts], cache)
            best = logits.argmax(-1).tolist()
            kept = 1 + next((index for index, token in enumerate(drafts) if token != best[index]), len(drafts))
            if rejected := len(best) - kept:
                cache.crop(-rejected)
            taps, answer, rounds = torch.cat([taps, new_taps[:kept]]), answer + best[:kept], rounds + 1
        end = next((index + 1 for index, token in enumerate(answer) if token in stops), most)
        return answer[: min(end, most)], rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("prompts")
    parser.add_argument("--limit", type=int, default=30)
    parser.add_argument("--max_new_tokens", type=int, default=128)
    arguments = parser.parse_args()
    model, peer = lit_dlm.load(arguments.export, device="cpu"), Peer(arguments.export)
    data = lit_dlm.DataModule(test=arguments.prompts, limit=arguments.limit)
    data.attach(model.codec, model.context_length, seed=0)
    prompts, most = [question.token_ids for question in data.prompts("test")], arguments.max_new_tokens
    replies = model.generate(prompts, max_new_tokens=most, adaptive=False)
    ours = [(reply.token_ids, reply.stats.speculation["drafter"].rounds) for reply in replies]
    theirs = [peer.decode(prompt, most, list(model.codec.stop_token_ids)) for prompt in prompts]
    for name, answers in (("lit-dlm", ours), ("speculators", theirs)):
        tokens, rounds = sum(len(tokens) - 1 for tokens, _ in answers), sum(rounds for _, rounds in answers)
        print(f"{name:<12} τ = {tokens / rounds:.4f}, {tokens} tokens in {rounds} rounds")
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"{same} of {len(prompts)} prompts have the same tokens and rounds.")


if __name__ == "__main__":
    main()
