import torch

from lit_dlm import Autoregressive, DLiteDrafter
from lit_dlm.methods.dlite import MarkovHead, ParallelHead, RefiningHead, SequentialHead, SingleStage
from tests.tiny import stock, tiny

K = 4
VARIANTS = {
    "DLite": {},
    "narrow, refining, one slot": {
        "width": 16,
        "head": RefiningHead(4),
        "composition": "feature",
        "vocabulary_size": 200,
    },
    "window": {"history": 5, "width": 16},
    "DFlash-like": {"history": "all", "composition": "none", "head": ParallelHead()},
    "DSpark-like": {"history": "all", "composition": "none", "head": MarkovHead(4)},
}


def drafter_for(folder, family="qwen3", config=None, **settings):
    """An untrained drafter, and its target as stock transformers."""
    target = tiny(Autoregressive, family, {"num_hidden_layers": 3, **(config or {})})
    target.save(folder / "target")
    defaults = {"draft_length": K, "feature_count": 2, "layers": 2, "head": SequentialHead(8), "recipe": SingleStage()}
    return DLiteDrafter(str(folder / "target"), **{**defaults, **settings}), stock(target)


def greedy(plain, prompt, count, **settings):
    ids = torch.tensor([prompt])
    output = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **settings)
    return output[0, len(prompt) :].tolist()


def script(stepper, texts, right):
    """Make each round's first `next(right)` drafts correct, and the next one wrong. The real drafter still runs."""
    draft = stepper.draft

    def scripted(rows, uniform):
        draft(rows, uniform)
        drafts, length = [], uniform.shape[1]
        for row in rows:
            text = next(text for text in texts if text[: len(row.tokens)] == row.tokens)
            tokens, count = (text[len(row.tokens) :] + [0] * length)[:length], next(right)
            drafts.append([token if index != count else (token + 1) % 250 for index, token in enumerate(tokens)])
        return torch.tensor(drafts), None

    stepper.draft = scripted
    return stepper
