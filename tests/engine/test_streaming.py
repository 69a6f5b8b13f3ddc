import random
import time

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_dlm import Sampler
from lit_dlm.data.chat.codec import Codec
from lit_dlm.engine.row import Request, Row
from lit_dlm.engine.streaming import Stream
from lit_dlm.methods.block_dlm import FixedCountSampler
from lit_dlm.methods.dlite import DraftSampler
from tests.methods.every_method import DECODERS, METHODS, decoder
from tests.tiny import random_tokens


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return tokenizer


def sentence_piece():
    pieces = ["a", "b", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def codec_of(build):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=build(), eos_token="<end>", pad_token="<pad>")
    return Codec(tokenizer, stop_token_ids=[])


def streamed(codec, blocks, stops=()):
    """The pieces after each block of tokens, and the row."""
    pieces = []
    stream = Stream(codec, stops, lambda update: pieces[-1].append(update.text))
    limit, sampler = 1 + sum(map(len, blocks)), Sampler(stop_strings=stops)
    row = Row(Request([0], 0, stream), slot=0, reused=0, limit=limit, sampler=sampler, codec=codec)
    for block in blocks:
        if not row.finish_reason:
            pieces.append([])
            row.extend(block)
            row.show(())
    return ["".join(parts) for parts in pieces], row


def in_blocks(token_ids, size):
    return [token_ids[start : start + size] for start in range(0, len(token_ids), size)]


def test_a_split_character_waits_for_its_last_byte():
    codec = codec_of(byte_level)
    blocks = in_blocks(codec.encode_text("a€😀b", special_tokens=False), 3)  # 1 + 3 + 4 + 1 bytes
    assert streamed(codec, blocks)[0] == ["a", "€", "😀b"]


def test_what_may_begin_a_stop_string_waits_until_it_cannot():
    codec = codec_of(byte_level)
    blocks = in_blocks(codec.encode_text("xyENxyzEND!!", special_tokens=False), 4)
    assert streamed(codec, blocks, ("END",))[0] == ["xy", "ENxyz", ""]


@pytest.mark.parametrize("build", [byte_level, sentence_piece])
def test_the_pieces_join_to_the_text_whatever_the_bytes_and_stop_strings(build):
    codec, rng = codec_of(build), random.Random(0)
    parts = [codec.encode_text(text, special_tokens=False) for text in ("a", "b", "é", "€", "😀", "\n", "<pad>")]
    parts += [part[:-1] for part in parts[2:5]] + [part[1:] for part in parts[2:5]] + [[2]]
    for _ in range(400):
        token_ids = [token for part in rng.choices(parts, k=8) for token in part]
        stops = tuple(rng.sample(["ab", "b€", "aab", "é\n", "😀a", "\ufffda"], rng.randrange(3)))
        pieces, row = streamed(codec, in_blocks(token_ids, rng.randrange(1, 6)), stops)
        text = codec.tokenizer.decode(row.tokens[1:], skip_special_tokens=True)
        assert "".join(pieces) == min([text, *(text.partition(stop)[0] for stop in stops)], key=len)


@pytest.mark.parametrize("name", DECODERS)
def test_every_method_streams_the_answer_that_it_gives_unwatched(name, tmp_path):
    model, prompt, updates = decoder(name, tmp_path), random_tokens(9), []
    [whole] = model.generate([prompt], max_new_tokens=24, seed=1)
    stop = whole.text[-4:-2]
    [cut] = model.generate([prompt], max_new_tokens=24, seed=1, stop_strings=stop)
    result = model.session(max_new_tokens=24, seed=1, stop_strings=stop).generate(prompt, stream=updates.append)
    assert result.token_ids == cut.token_ids
    assert "".join(update.text for update in updates) == whole.text.partition(stop)[0]


def test_a_block_is_seen_to_fill_in_one_mask_at_a_time(tmp_path):
    model, updates = METHODS["block_dlm"](tmp_path, sampler=FixedCountSampler(tokens_per_step=1)), []
    model.session(max_new_tokens=4).generate(random_tokens(8), stream=updates.append)
    assert [update.ahead.count(None) for update in updates if update.ahead] == [4, 3, 2, 1]


@pytest.mark.parametrize(("name", "passes"), [("sigma", 2), ("pdd", 2)])
def test_latents_are_seen_after_every_denoising_pass(name, passes, tmp_path):
    model, events = decoder(name, tmp_path), []
    model.backbone.register_forward_pre_hook(lambda *_: events.append("pass"))

    def watch(update):
        if len(update.ahead) == model.block_size and None not in update.ahead:
            events.append("seen")

    model.session(max_new_tokens=model.block_size).generate(random_tokens(8), stream=watch)
    assert events == ["pass", *["pass", "seen"] * passes, "pass"]


def test_accepted_drafts_are_marked(tmp_path):
    model, updates = METHODS["dlite"](tmp_path, sampler=DraftSampler(prompt_match=1, max_new_tokens=200)), []
    result = model.session().generate(list(range(250)), stream=updates.append)
    accepted = sum(sum(record.accepted) for record in result.stats.speculation.values())
    assert 0 < accepted - 7 <= sum(update.drafted for update in updates) <= accepted  # the limit may cut a round


def test_the_watchers_time_is_not_the_rows(monkeypatch):
    clock, codec = [0.0], codec_of(byte_level)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    request = Request([0], 0, lambda *_: clock.__setitem__(0, clock[0] + 100))
    row = Row(request, slot=0, reused=0, limit=4, sampler=Sampler(), codec=codec)
    for tokens in ([], [1], [2], [3]):
        clock[0] += 1
        row.count_pass("decode")
        row.extend(tokens)
        row.show(())
    assert (row.result().stats.time_to_first_token, row.result().stats.decode_time) == (2, 2)


@pytest.mark.parametrize("build", [byte_level, sentence_piece])
def test_the_work_of_streaming_is_in_proportion_to_the_new_tokens(build):
    codec, decoded = codec_of(build), []
    token_ids, decode = codec.encode_text("ab é€a", special_tokens=False) * 200, codec.decode
    codec.decode = lambda ids, **options: decoded.extend(ids) or decode(ids, **options)
    assert "".join(streamed(codec, in_blocks(token_ids, 1))[0]) == decode(token_ids)
    assert len(decoded) < 8 * len(token_ids)
