"""Finding the answers in a batch: the runs of supervised tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.data.batch import Documents


class Answers(NamedTuple):
    """A answers. A document of plain text is one answer."""

    document: Tensor  # [A]
    start: Tensor  # [A] position in the document
    end: Tensor  # [A]
    complete: Tensor  # [A] bool: it ends with a stop token, and was not cut off


def find_answers(documents: Documents, stop_token_ids: Sequence[int], *, skip_first_token: bool = False) -> Answers:
    begins_document = documents.positions == 0
    supervised = documents.supervised & ~begins_document if skip_first_token else documents.supervised
    continues = supervised & supervised.roll(1) & ~begins_document
    first = (supervised & ~continues).nonzero()[:, 0]
    last = (supervised & ~continues.roll(-1)).nonzero()[:, 0]
    return Answers(
        document=documents.document_index[first],
        start=documents.positions[first],
        end=documents.positions[last] + 1,
        complete=torch.isin(documents.token_ids[last], torch.tensor(stop_token_ids, dtype=torch.int64)),
    )
