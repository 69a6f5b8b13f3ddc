"""The masks over which a continuation's log-likelihood bound is averaged."""

import torch

from lit_dlm.methods.block_dlm.blocks import MaskedBlocks
from lit_dlm.methods.block_dlm.masking import Masks, all_masks, bound_masks, gumbel_noise
from lit_dlm.methods.shared.noise import stratified_uniform
from lit_dlm.seeds import seeded_generator


def likelihood_draws(blocks: MaskedBlocks, *, draws: int, seed: int) -> tuple[MaskedBlocks, Masks]:
    """Each block, repeated for each of its masks: all there are if that is no more work, else `draws` of them.

    The n-th block of any continuation gets the same draws, so that candidates differ by more than their noise.
    """
    width = blocks.max_width
    parts = []
    for index, (scored, count) in enumerate(zip(blocks.scored(width), blocks.scored_count.tolist(), strict=True)):
        if 2**count - 1 <= draws:
            parts.append(all_masks(scored))
            continue
        generator = seeded_generator(seed, "score", index)
        uniform = stratified_uniform(draws, generator)
        masked, weight = bound_masks(
            blocks[torch.full((draws,), index)], uniform, gumbel_noise((width, draws), generator).T
        )
        parts.append(Masks(masked, weight / draws))
    repeated = torch.repeat_interleave(torch.tensor([len(part.weight) for part in parts]))
    return blocks[repeated], Masks(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))
