import pytest
import torch
from scipy.stats import chisquare

from lit_dlm import Sampler
from lit_dlm.engine.stepping.verify import NO_DRAFT, read_verified, verify


def test_greedy_verification_keeps_each_rows_matching_prefix_and_adds_one_token():
    logits = torch.eye(5)[torch.tensor([[1, 2, 3, 4]] * 4)]
    drafts = torch.tensor([[1, 2, 3], [1, 0, 3], [0, 2, 3], [1, 2, NO_DRAFT]])
    assert read_verified(verify(Sampler(), logits, drafts, torch.zeros(4, 4))) == [[1, 2, 3, 4], [1, 2], [1], [1, 2, 3]]


@pytest.mark.parametrize("kind", ["sampled", "certain", "absent"])
def test_the_first_token_has_the_models_law_whatever_was_drafted(kind):
    count, p, q = 6000, torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([0.6, 0.1, 0.25, 0.05])
    drafts = {
        "sampled": q.multinomial(count, True),
        "certain": torch.full((count,), 2),
        "absent": torch.full((count,), NO_DRAFT),
    }
    proposal = q.expand(count, 1, 4) if kind == "sampled" else None
    logits, uniform = p.log().expand(count, 2, 4), torch.rand(count, 2)
    rows = read_verified(verify(Sampler(temperature=1), logits, drafts[kind][:, None], uniform, proposal))
    assert chisquare(torch.tensor([row[0] for row in rows]).bincount(), [600, 1200, 1800, 2400]).pvalue > 0.01
    acceptance = {"sampled": 0.5, "certain": 0.3, "absent": 0}[kind]  # Σ min(p, q)
    assert sum(len(row) - 1 for row in rows) / count == pytest.approx(acceptance, abs=0.02)
