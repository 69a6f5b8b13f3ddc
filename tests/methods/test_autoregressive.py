import pytest
import torch
from torch.testing import assert_close

from lit_dlm import Autoregressive, UserError
from tests.tiny import chat, documents, random_tokens, stock, tiny, whole_batch


def test_the_loss_is_that_of_transformers_on_the_supervised_tokens():
    model = tiny(Autoregressive)
    chats = [chat(random_tokens(4), random_tokens(3), random_tokens(2), random_tokens(5)), chat([], random_tokens(6))]
    total = 0
    for (token_ids, supervised), count in zip(chats, (8, 5), strict=True):
        ids = torch.tensor([token_ids])
        total += count * stock(model)(ids, labels=ids.masked_fill(~torch.tensor([supervised]), -100)).loss
    assert_close(model(whole_batch(documents(*chats)))["loss"], total / 13)


@pytest.mark.parametrize("config", [{}, {"sliding_window": 3}])
def test_score_is_the_sum_of_next_token_log_probabilities(config):
    model = tiny(Autoregressive, "mistral", config)
    contexts = [random_tokens(5), random_tokens(1), random_tokens(5)]
    continuations = [random_tokens(6, 1), random_tokens(2, 1), random_tokens(1, 1)]
    expected = []
    for context, continuation in zip(contexts, continuations, strict=True):
        log_p = stock(model)(torch.tensor([context + continuation])).logits[0, len(context) - 1 :].log_softmax(-1)
        expected.append(log_p[torch.arange(len(continuation)), continuation].sum())
    assert_close(model.score(contexts, continuations), torch.stack(expected), atol=1e-4, rtol=1e-5)


def test_embed_is_the_mean_of_the_causal_last_layer():
    model, texts = tiny(Autoregressive), ["Ann has 3 pens", "x", "something else"]
    encoded = [torch.tensor([model.tokenizer(text)["input_ids"]]) for text in texts]
    expected = torch.stack([stock(model).model(ids).last_hidden_state[0].mean(0) for ids in encoded])
    assert_close(model.embed(texts, batch_size=2), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("contexts", "continuations", "cause"),
    [(["a"], ["b", "c"], "1 contexts, but 2"), ([""], ["b"], "Context 0 has no tokens"), (["a" * 15], ["bb"], "of 16")],
)
def test_score_names_what_it_cannot_score(contexts, continuations, cause):
    with pytest.raises(UserError, match=cause):
        tiny(Autoregressive, config={"max_position_embeddings": 16}).score(contexts, continuations)
