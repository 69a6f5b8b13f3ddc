"""Small tasks of each kind, and their scores by stock transformers, scipy and the metrics' definitions."""

import random
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

from tests.tiny import stock, write_rows

WORDS = ["Ann", "has", "pens", "buys", "loses", "how", "many", "so", *map(str, range(12))]


def sentences(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, 9))) for _ in range(count)]


LEFT, RIGHT, DOCUMENTS, QUERIES = sentences(12, 0), sentences(12, 1), sentences(14, 2), sentences(5, 3)
GOLD = [0.4 * index for index in range(12)]
LABELS = ["red", "green", "blue"] * 4
CANDIDATES = [list(range(query, query + 6)) for query in range(5)]  # the first is the relevant one
SEARCH = {
    "corpus": [{"_id": f"d{index}", "text": text} for index, text in enumerate(DOCUMENTS)],
    "queries": [{"_id": index, "text": text} for index, text in enumerate(QUERIES)],
    "qrels": [{"query-id": index, "corpus-id": f"d{index}", "score": 1} for index in range(5)],
}
PAIRS = [{"sentence1": left, "sentence2": right} for left, right in zip(LEFT, RIGHT, strict=True)]
FILES = {
    "STSBenchmark": {"test": [{**pair, "score": score} for pair, score in zip(PAIRS, GOLD, strict=True)]},
    "STS17": {"test": [{**pair, "score": 5 - score} for pair, score in zip(PAIRS[:8], GOLD, strict=False)]},
    "SciFact": SEARCH,
    "SciDocsRR": {
        **SEARCH,
        "top_ranked": [{"query-id": own[0], "corpus-ids": [f"d{index}" for index in own]} for own in CANDIDATES],
    },
    "Banking77Classification": {
        split: [{"text": text, "label": label} for text, label in zip(texts, LABELS, strict=True)]
        for split, texts in (("train", LEFT), ("test", LEFT[:4] + RIGHT[4:]))
    },
    "SprintDuplicateQuestions": {"test": [{**pair, "labels": index % 2} for index, pair in enumerate(PAIRS)]},
    "TwentyNewsgroupsClustering": {"test": [{"sentences": LEFT[:3] * 4, "labels": LABELS}]},
}


def local(*names, **replaced):
    """Writes these tasks' files, and returns the flags that run them."""
    for name in names:
        Path(name).mkdir(exist_ok=True)
        for stem, rows in {**FILES[name], **replaced}.items():
            write_rows(Path(name, f"{stem}.jsonl"), rows)
    return f"--tasks {' '.join(names)} --local {' '.join(f'{name}={name}' for name in names)}"


@torch.no_grad()
def pooled(model, texts, *, causal=True):
    """Each text is a string or token ids."""
    plain, means = stock(model).model, []
    for text in texts:
        ids = model.tokenizer(text)["input_ids"] if isinstance(text, str) else text
        mask = None if causal else torch.zeros(1, 1, len(ids), len(ids))
        means.append(plain(torch.tensor([ids]), attention_mask=mask).last_hidden_state[0].mean(0))
    return torch.stack(means).numpy()


def cosines(model, first, second, **attention):
    return 1 - cdist(pooled(model, first, **attention), pooled(model, second, **attention), "cosine")


def sts_score(model, **attention):
    return spearmanr(GOLD, cosines(model, LEFT, RIGHT, **attention).diagonal()).statistic


def expected_scores(model):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import average_precision_score

    pairs, search = cosines(model, LEFT, RIGHT).diagonal(), cosines(model, QUERIES, DOCUMENTS)
    ranks = (search >= search.diagonal()[:, None]).sum(1)
    reranks = np.array([(search[own[0], own] >= search[own[0], own[0]]).sum() for own in CANDIDATES])
    # mteb trains on up to 8 texts of a label, which here is all of them.
    left, right = pooled(model, LEFT), pooled(model, RIGHT)
    classifier = LogisticRegression(max_iter=100).fit(left, LABELS)
    # mteb takes the best of four measures of closeness.
    closeness = [pairs, (left * right).sum(1), *(-np.linalg.norm(left - right, order, axis=1) for order in (1, 2))]
    return {
        "STSBenchmark": spearmanr(GOLD, pairs).statistic,
        "STS17": -spearmanr(GOLD[:8], pairs[:8]).statistic,
        "SciFact": np.mean((ranks <= 10) / np.log2(1 + ranks)),
        "SciDocsRR": np.mean(1 / reranks),
        "Banking77Classification": classifier.score(np.concatenate([left[:4], right[4:]]), LABELS),
        "SprintDuplicateQuestions": max(average_precision_score([0, 1] * 6, close) for close in closeness),
        "TwentyNewsgroupsClustering": 1.0,  # each label's texts are one point
    }
