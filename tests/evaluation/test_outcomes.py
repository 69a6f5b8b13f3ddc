from lit_dlm.evaluation.outcomes import figures


def test_the_sources_of_drafts_share_the_tokens_of_all_answers():
    found = figures([{"drafter/tau": (6, 3)}, {"drafter/tau": (4, 2), "prompt/tau": (30, 5)}])
    assert found == {"drafter/tau": 2, "prompt/tau": 6, "drafter/share": 0.25, "prompt/share": 0.75}
