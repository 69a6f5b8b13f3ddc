"""What is recorded of a fixture when it is made, and measured again when it is tested."""

PROMPTS = ["a", "f", "k"]


def answers(model):
    """The passes are there because a drafter's weights show in nothing else."""
    return [
        {"text": answer.text, "token_ids": list(answer.token_ids), "passes": dict(answer.stats.passes)}
        for answer in model.generate(PROMPTS)
    ]


def scores(model):
    """Of a right continuation and of two wrong ones."""
    return model.score(["a :", "a :", "f :"], ["b c d", "b d c", "l"]).tolist()
