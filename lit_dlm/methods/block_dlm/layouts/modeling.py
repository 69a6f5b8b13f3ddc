"""Masked block diffusion on transformers' own layers. lit-dlm copies this file into its exports, and never runs it.

An answer is written block by block. A block starts as masks, and each pass fills in those that the model is surest of.
A token sees its own block and all before it. The settings are under `block_diffusion` in config.json.
"""

import hashlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, Qwen3Config, Qwen3ForCausalLM
from transformers.modeling_outputs import CausalLMOutput

MASK = -1  # The mask's own id will not do: it can occur in a prompt.
STANDARD = ("max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "eos_token_id", "pad_token_id")
OWN = ("threshold", "tokens_per_step", "block_size", "blocks_from_prompt_end", "whole_prompt", "seed")
#: What a generation config may hold besides, with the value at which it does nothing.
NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
NEUTRAL |= dict.fromkeys(("min_length", "min_new_tokens", "min_p", "bad_words_ids", "suppress_tokens"), 0)


class BlockDiffusionConfig(Qwen3Config):
    model_type = "block_diffusion"


class BlockDiffusionLM(Qwen3ForCausalLM):
    config_class = BlockDiffusionConfig
    _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = False  # they would not take its masks

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> CausalLMOutput:
        """With blocks from each row's start. A mask's logits are at its own position, or with a shift one before."""
        is_real = torch.ones_like(input_ids).bool() if attention_mask is None else attention_mask.bool()
        positions = (is_real.cumsum(-1) - 1).where(is_real, -1)
        blocks = positions // self.config.block_size * (self.config.block_diffusion["canvas"] is None)
        return CausalLMOutput(logits=self.lm_head(self.read(input_ids, positions, blocks, DynamicCache())))

    def read(self, tokens: Tensor, positions: Tensor, blocks: Tensor, cache: DynamicCache) -> Tensor:
        """The final states of the columns that are not cached yet. All are [rows, length]; padding has position < 0."""
        config, new = self.config, slice(cache.get_seq_length(), None)
        places = positions[:, new].clamp(0, config.max_position_embeddings - 1)
        query, key = positions[:, None, new, None], positions[:, None, None]
        full = (blocks[:, None, new, None] >= blocks[:, None, None]) & ((query < 0) == (key < 0))
        window = config.block_diffusion["family"] != "llama" and config.sliding_window
        near = full & (key > query - window) if window else full
        masks: Any = [(~visible).to(self.dtype) * torch.finfo(self.dtype).min for visible in (full, near)]
        has_two_kinds = config.block_diffusion["family"].startswith("qwen")
        masks = {"full_attention": masks[0], "sliding_attention": masks[1]} if has_two_kinds else masks[1]
        token_ids = tokens[:, new].where(tokens[:, new] != MASK, config.mask_token_id)
        return self.model(token_ids, masks, places, cache, use_cache=True).last_hidden_state

    @torch.no_grad()
    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **settings: Any) -> Tensor:
        """`input_ids`, padded on either side, and after them each row's answer with its EOS, padded on the right.

        `settings` are those named in `STANDARD` and `OWN`, `stop_strings` with a `tokenizer`, or a `generation_config`.
        """
        how, config = self.decoding_settings(settings), self.config
        size, shift, canvas = how.block_size, config.block_diffusion["token_shift"], config.block_diffusion["canvas"]
        is_real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        prompts = [ids[real.bool()].tolist() for ids, real in zip(input_ids, is_real, strict=True)]
        context = config.max_position_embeddings
        rows = [Row(prompt, prompts[:index].count(prompt), context, how) for index, prompt in enumerate(prompts)]

        # Pad anew, so that all rows' first blocks start in the same column. Such a block may hold its prompt's tail.
        from_end = how.blocks_from_prompt_end or how.whole_prompt or canvas
        heads = [len(prompt) - (0 if from_end else len(prompt) % size) for prompt in prompts]
        first = start = max(heads)
        width = first + 2 * size + max(row.limit for row in rows) + (canvas or 0)
        padded = [[0] * (first - head) + prompt + [MASK] * width for head, prompt in zip(heads, prompts, strict=True)]
        tokens = torch.tensor([row[:width] for row in padded], device=self.device)
        positions = torch.arange(-first, width - first, device=self.device) + tokens.new_tensor(heads)[:, None]
        blocks = torch.zeros_like(positions) if how.whole_prompt or canvas else positions // size

        cache = DynamicCache()
        while not all(row.has_ended for row in rows):
            # With a canvas there are no blocks to attention: every pass reads the prompt and the whole canvas.
            seen = start + (canvas - (start - first) % canvas if canvas else size)
            end = min(start + size, seen)
            blocks[:, start:end] = 0 if canvas else start
            block = tokens[:, start:end]
            while active := [index for index, row in enumerate(rows) if not row.has_ended and MASK in block[index]]:
                cached = cache.get_seq_length()
                hidden = self.read(tokens[:, :seen], positions[:, :seen], blocks[:, :seen], cache)
                cache.crop((0 if canvas else max(0, start - shift)) - seen)  # keep only what is final
                logits = self.lm_head(hidden.roll(int(shift), 1)[:, start - cached : end - cached]).float()
                logits[..., config.mask_token_id] = -torch.inf
                for index in active:
                    rows[index].fill_in(block[index], logits[index])
                    rows[index].take(tokens[index, first - heads[index] : end].tolist())
            start = end

        longest = max(len(row.answer) for row in rows)
        answers = [row.answer + [how.pad_token_id or 0] * (longest - len(row.answer)) for row in rows]
        return torch.cat([input_ids, input_ids.new_tensor(answers)], dim=1)

    def decoding_settings(self, given: dict[str, Any]) -> SimpleNamespace:
        """Those of config.json, then of the generation config, then of the call."""
        configs = self.generation_config, given.pop("generation_config", None) or self.generation_config
        own, passed = ({key: x for key, x in one.to_diff_dict().items() if x is not None} for one in configs)
        known, harmless = (*STANDARD, *OWN, "stop_strings", "tokenizer"), ("token_type_ids", "use_cache")
        given = {name: value for name, value in given.items() if value is not None and name not in harmless}
        active = {name for name, value in NEUTRAL.items() if passed.get(name) and passed[name] != value}
        if "max_length" in passed and "max_new_tokens" not in passed | given:
            active.add("max_length")
        if unknown := sorted(given.keys() - known | active):
            raise ValueError(f"Block diffusion has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
        if given.keys() & {"threshold", "tokens_per_step"}:
            given = {"threshold": None, "tokens_per_step": None} | given
        if given.get("temperature"):
            given = {"do_sample": True} | given
        stored = {"block_size": self.config.block_size} | self.config.block_diffusion["sampler"]
        stored["temperature"] = stored["temperature"] or 1.0  # for `do_sample` to switch on
        how = SimpleNamespace(**dict.fromkeys(known) | stored | own | passed | given)
        if (how.threshold is None) == (how.tokens_per_step is None):
            raise ValueError("Give either a threshold or tokens_per_step.")
        if min(how.block_size, how.max_new_tokens) < 1 or how.temperature < 0 or how.top_p <= 0:
            raise ValueError("block_size, max_new_tokens and top_p must be above 0, and temperature at least 0.")
        if how.stop_strings and how.tokenizer is None:
            raise ValueError("stop_strings need a tokenizer.")
        how.temperature = how.temperature if how.do_sample else 0
        how.stop_strings = [how.stop_strings] if isinstance(how.stop_strings, str) else how.stop_strings or []
        how.eos_token_id = [] if how.eos_token_id is None else torch.as_tensor(how.eos_token_id).flatten().tolist()
        how.seed = int(torch.randint(2**62, ())) if how.seed is None else how.seed
        return how


class Row:
    """One prompt's answer. Its random numbers depend on the seed and the prompt, and not on the rest of the batch."""

    def __init__(self, prompt: list[int], repeat: int, context: int, how: SimpleNamespace) -> None:
        if not 0 < len(prompt) < context:
            raise ValueError(f"A prompt has {len(prompt)} tokens. It needs at least 1, and fewer than {context}.")
        self.prompt, self.how, self.limit = prompt, how, min(how.max_new_tokens, context - len(prompt))
        self.answer, self.has_ended = list[int](), False
        self.generator = torch.Generator().manual_seed(hashed(how.seed, hashed(*prompt), repeat))

    def fill_in(self, block: Tensor, logits: Tensor) -> None:
        """Replace the masks that the rule accepts, and the surest in any case."""
        is_mask = block == MASK
        chosen = self.sample(logits) if self.how.temperature else logits.argmax(-1)
        confidence = logits.softmax(-1).gather(-1, chosen[:, None])[:, 0].where(is_mask, -1)
        if confidence.isnan().any():
            raise ValueError("The logits are not finite: the weights have diverged, or overflow in this precision.")
        rank = confidence.argsort(descending=True, stable=True).argsort()
        is_sure = rank < self.how.tokens_per_step if self.how.threshold is None else confidence >= self.how.threshold
        block[:] = chosen.where(is_mask & (is_sure | (rank == 0)), block)

    def sample(self, logits: Tensor) -> Tensor:
        scores = (logits - logits.amax(-1, keepdim=True)) / self.how.temperature
        if 0 < self.how.top_k < scores.shape[-1]:
            scores = scores.masked_fill(scores < scores.topk(self.how.top_k).values[:, -1:], -torch.inf)
        if self.how.top_p < 1:
            ranked, order = scores.softmax(-1).sort(descending=True)
            beyond = ranked.cumsum(-1) - ranked >= self.how.top_p
            scores = scores.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
        sums = scores.softmax(-1).cumsum(-1, dtype=torch.float32 if scores.is_mps else torch.float64)
        uniform = torch.rand(self.how.block_size, generator=self.generator)[: len(sums), None].to(sums.device)
        return torch.searchsorted(sums, (1 - uniform) * sums[:, -1:])[:, 0].clamp(max=sums.shape[-1] - 1)

    def take(self, tokens: list[int]) -> None:
        """A token is final, and may end the answer, once no mask is left of it."""
        for token in tokens[len(self.prompt) + len(self.answer) :]:
            if token == MASK or self.has_ended:
                return
            self.answer.append(token)
            text = self.how.tokenizer.decode(self.answer) if self.how.stop_strings else ""
            has_stopped = token in self.how.eos_token_id or any(stop in text for stop in self.how.stop_strings)
            self.has_ended = has_stopped or len(self.answer) == self.limit


def hashed(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little") >> 1
