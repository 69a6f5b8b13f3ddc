import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.token_cache import long_text

WORDS = ["a", "the", " the", " ", "  ", ".\n", "\n\n", "12", "it's", "世界。", "<s>"]


def trained(*, sentencepiece):
    """As Llama 2's, with a space in front and tokens that span words, or as GPT-2's."""
    backend = Tokenizer(models.BPE())
    if sentencepiece:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        specials = [("<s>", 0), ("</s>", 1)]
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=specials)
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([first + second for first in WORDS for second in WORDS], trainer)
    return Codec(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), stop_token_ids=[])


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_stretches_give_the_tokens_of_the_whole_text(sentencepiece, monkeypatch):
    codec = trained(sentencepiece=sentencepiece)
    monkeypatch.setattr(long_text, "_AROUND", 32)

    @settings(max_examples=50, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(WORDS), min_size=40, max_size=80).map("".join), st.integers(1, 20))
    def check(text, stretch):
        monkeypatch.setattr(long_text, "STRETCH", stretch)
        assert long_text.encode_long_text(text, codec).tolist() == codec.tokenizer.encode(text)

    check()


def test_the_tokenizer_never_gets_a_long_text_whole(attached, write, codec, monkeypatch):
    texts = ["short", "Ann has 7 pens .\n" * 500, "last"]
    expected = codec.tokenizer.encode("".join(text + codec.tokenizer.eos_token for text in texts))
    sizes, encode = [], Codec.encode_texts

    def measured(self, texts, **options):
        sizes.extend(map(len, texts))
        return encode(self, texts, **options)

    monkeypatch.setattr(Codec, "encode_texts", measured)
    monkeypatch.setattr(long_text, "STRETCH", 1000)
    assert attached(val=write([{"text": text} for text in texts])).val_documents().token_ids.tolist() == expected
    assert max(sizes) < 2000
