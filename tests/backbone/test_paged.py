"""Passes over pages, through the plain decoder, against transformers."""

import pytest
import torch
from torch.testing import assert_close

from lit_dlm import Autoregressive
from lit_dlm.backbone.kv.cache import Segment, lay_out_segments
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.kv.pages import PagePool
from tests.tiny import random_tokens, stock, tiny


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("config", [{}, {"sliding_window": 6}])
def test_ragged_passes_over_interleaved_pages_in_a_pool_that_grows_get_the_logits_of_transformers(config, padded):
    model, texts, seen = tiny(Autoregressive, "mistral", config), [random_tokens(140), random_tokens(70)], []
    backbone, cache = model.backbone, PagedCache(PagePool(2, most=5), slots=3)
    with backbone.inference("plain"):
        for (a, b), (c, d) in [((0, 63), (0, 3)), ((63, 64), (3, 4)), ((64, 140), (4, 70))]:
            segments = [Segment.block_causal(0, a, texts[0][a:b]), Segment.block_causal(2, c, texts[1][c:d])]
            token_ids, layout = lay_out_segments(cache, segments)
            count = len(token_ids)
            if padded:
                token_ids, layout = torch.cat([token_ids, token_ids[:1]]), layout.padded(count + 1, 4, 128, 8)
            seen.append(backbone.logits(backbone(token_ids, layout))[:count].split([b - a, d - c]))
    expected = torch.cat([stock(model)(torch.tensor([text])).logits[0] for text in texts])
    assert_close(torch.cat([part for row in zip(*seen, strict=True) for part in row]), expected, atol=2e-4, rtol=1e-4)
    assert cache.pool.available == 0
