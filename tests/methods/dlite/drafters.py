import torch

from lit_dlm import Autoregressive, DLiteDrafter
from lit_dlm.data.batching.batch import Documents
from lit_dlm.methods.dlite import LayerConfig, MarkovHead, ParallelHead, RefiningHead, SequentialHead, SingleStage
from lit_dlm.methods.dlite.rounds import Examples, Rounds
from tests.tiny import stock, tiny

K = 4
RAW = {"normalise_inputs": False, "mask_token_id": 251, "layer_config": LayerConfig(rope_parameters="target")}
DFLASH = {**RAW, "history": "all", "composition": "none", "target_layers": [0, 1], "head": ParallelHead()}
DSPARK = {
    **DFLASH,
    "anchor_predicts": True,
    "head": MarkovHead(4, confidence="hidden_and_token"),
    "recipe": SingleStage("dspark"),
}
SLIDING = LayerConfig(sliding_window=5, sliding_layers=[1], causal_layers=[1])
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
    "DSpark, one sliding layer": {**DSPARK, "layer_config": SLIDING},
}


def drafter_for(folder, family="qwen3", config=None, **settings):
    """An untrained drafter, and its target as stock transformers."""
    target = tiny(Autoregressive, family, {"num_hidden_layers": 3, **(config or {})})
    target.save(folder / "target")
    defaults = {"draft_length": K, "feature_count": 2, "layers": 2, "head": SequentialHead(8), "recipe": SingleStage()}
    return DLiteDrafter(str(folder / "target"), **{**defaults, **settings}), stock(target)


def shaken(model):
    """Norms start at 1, which would hide a wrong name."""
    with torch.no_grad():
        for parameter in model.drafter.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def predictions(model, text, anchors):
    """As in training, at these places of one document."""
    documents = Documents.from_lists([text], [[True] * len(text)])
    examples = Examples.of(documents, Rounds(torch.tensor(anchors), torch.ones(len(anchors), model.draft_length)))
    return model._predict(model.drafter, examples, model._reader(documents))


@torch.no_grad()
def draft_logits(model, text, anchors):
    """[anchors, K, V′]"""
    found = predictions(model, text, anchors)
    return found.logits(found.features).unflatten(0, (len(anchors), -1))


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
