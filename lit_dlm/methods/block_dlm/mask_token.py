"""Giving a model a mask token."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_dlm.data.chat.codec import MASK_TOKEN


@torch.no_grad()
def ensure_mask_token(tokenizer: PreTrainedTokenizerBase, transformer: PreTrainedModel) -> int:
    """The tokenizer's own, else a new one in a spare row of the embeddings, else in a row added to them."""
    is_new = tokenizer.mask_token_id is None and MASK_TOKEN not in tokenizer.get_vocab()
    if tokenizer.mask_token_id is None:
        tokenizer.add_special_tokens({"mask_token": MASK_TOKEN})
    token: int = tokenizer.mask_token_id
    rows = transformer.get_input_embeddings().num_embeddings
    if token >= rows:
        transformer.resize_token_embeddings(token + 1, mean_resizing=False)
    if is_new or token >= rows:
        # The mean of the trained rows: as an input it is in range, and as a logit it never wins.
        for table in (transformer.get_input_embeddings(), transformer.get_output_embeddings()):
            table.weight[token] = table.weight[: min(token, rows)].mean(0)
    return token
