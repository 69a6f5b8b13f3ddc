"""Greedy decoding against llama.cpp, on the same bf16 weights. It needs the extra `benchmarks`."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.measuring import Comparison, now, take_turns
from benchmarks.parts.generation import PROMPT, Answerer
from benchmarks.subjects import Subject
from lit_dlm import Sampler
from lit_dlm.engine.scheduling.prefix_cache import common_length
from lit_dlm.engine.stepping.lasting import NextTokenStepper


def write_gguf(model: PreTrainedModel, path: Path) -> None:
    """A Llama with its matrices in bf16, and without a tokenizer."""
    import gguf

    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError("Only a model of type llama with unscaled RoPE can be written as a GGUF here.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # A tied head is left out, as llama.cpp expects.
        weight = parameter.detach()
        if ".q_proj." in name or ".k_proj." in name:
            weight = _pair_the_halves(weight, config.head_dim)
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if weight.ndim == 1:
            writer.add_tensor(theirs, weight.float().numpy())
        else:
            raw = weight.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(theirs, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_the_halves(weight: Tensor, head_dim: int) -> Tensor:
    """llama.cpp rotates neighbouring outputs, and transformers each output with the one half a head further on."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


class LlamaCpp:
    """A contender: llama.cpp's own calls and an argmax, with torch's number of threads and no sampler in between."""

    def __init__(self, path: Path, prompt: list[int], count: int, *, flash_attention: bool) -> None:
        import llama_cpp as api

        self.api, self.prompt, self.count, self.decode_times = api, prompt, count, list[float]()
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        api.llama_backend_init()
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.flash_attn_type = len(prompt) + count, int(flash_attention)
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self.context = api.llama_init_from_model(self.model, settings)
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))

    def __call__(self) -> float:
        """Milliseconds per new token, with the prefill."""
        started = now()
        self.answer(self.prompt)
        return (now() - started) / self.count

    def answer(self, prompt: list[int]) -> list[int]:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        tokens, started = [self._next_after(prompt)], now()
        while len(tokens) < self.count:
            tokens.append(self._next_after(tokens[-1:]))
        self.decode_times.append((now() - started) / (self.count - 1))
        return tokens

    def close(self) -> None:
        self.api.llama_free(self.context)
        self.api.llama_model_free(self.model)

    def _next_after(self, tokens: list[int]) -> int:
        array = (self.api.llama_token * len(tokens))(*tokens)
        if status := self.api.llama_decode(self.context, self.api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode failed with {status}.")
        return int(np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), (self.vocab_size,)).argmax())


def against_llama_cpp(subject: Subject, count: int, rounds: int) -> Iterator[Comparison]:
    """Each row is against the faster of llama.cpp's two kinds of attention."""
    ours = Answerer(subject, NextTokenStepper(subject.backbone, Sampler(max_new_tokens=count)), prefill=True)
    # Text, as random tokens lead to near ties, which llama.cpp's bf16 activations and fp16 cache may break otherwise.
    text = subject.tokenizer.encode("The capital of France is Paris, and the capital of")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(subject.stock, path := Path(folder, "model.gguf"))
        peers = {f"flash {on}": LlamaCpp(path, ours.prompt, count, flash_attention=on) for on in (False, True)}
        try:
            agreed = common_length(ours.session.generate(text).token_ids, peers["flash False"].answer(text))
            found = take_turns(rounds, {"ours": ours, **peers})
        finally:
            for peer in peers.values():
                peer.close()
    if agreed < min(count, 4):
        raise RuntimeError(f"llama.cpp's answer differs from ours at token {agreed}: it is not running the same model.")
    work, peer = f"AR, batch 1, prompt of {PROMPT}, {count} new tokens", "llama.cpp, bf16"
    steps = min((one.decode_times[-rounds:] for one in peers.values()), key=np.median)
    note = f"The first {agreed} of {count} greedy tokens of a text are the same"
    yield Comparison(f"{work}, after prefill", peer, "ms/token", ours.decode_times[-rounds:], steps, 1, note=note)
    whole = min((found[name] for name in peers), key=np.median)
    yield Comparison(f"{work}, with prefill", peer, "ms/token", found["ours"], whole)
