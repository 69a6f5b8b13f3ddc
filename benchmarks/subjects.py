"""The models that are measured: each once as transformers has it, and once as our backbone."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Config

from lit_dlm.backbone.decoders import Decoder
from lit_dlm.backbone.model import Backbone
from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.word_problems import build_tokenizer
from lit_dlm.engine.engine import Engine
from lit_dlm.engine.scheduling.scheduler import Scheduler
from lit_dlm.engine.session import Session
from lit_dlm.engine.stepping.launcher import Launcher
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.storage.sources import open_source

_QWEN3 = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": {**_QWEN3, "num_hidden_layers": 28, "num_attention_heads": 16, "head_dim": 128}
    | {"hidden_size": 1024, "intermediate_size": 3072, "tie_word_embeddings": True},
    "Qwen3-4B": {**_QWEN3, "hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "Qwen3-8B": {**_QWEN3, "hidden_size": 4096, "intermediate_size": 12288},
    "small": {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 400}
    | {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16},
}


@dataclass
class Subject:
    name: str
    stock: PreTrainedModel
    tokenizer: Any

    def __post_init__(self) -> None:
        self.backbone = Backbone(sharing_weights(self.stock)).eval()
        self.stock.eval()
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    @classmethod
    def pretrained(cls, name: str) -> "Subject":
        source = open_source(name)
        return cls(name, source.transformer({}), source.tokenizer())

    @classmethod
    def random(cls, shape: str, device: torch.device, **changes: Any) -> "Subject":
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        with device:
            stock = AutoModelForCausalLM.from_config(Qwen3Config(**SHAPES[shape] | changes), dtype=dtype)
        return cls(shape, stock, build_tokenizer())

    @property
    def weight_bytes(self) -> int:
        """What a pass has to read: of the input embeddings, only a few rows."""
        layers = sum(weight.nbytes for weight in self.stock.model.layers.parameters())
        return layers + self.stock.get_output_embeddings().weight.nbytes

    def weight_reader(self) -> Callable[[], None]:
        """Reads as many bytes as a pass has to."""
        stream = torch.ones(self.weight_bytes // 4, device=self.backbone.device)

        def read() -> None:
            stream.sum()

        return read

    def fused_decoder(self) -> Decoder:
        decoder = self.backbone.decoder()
        if decoder.runs_modules:
            raise RuntimeError("The fused decoder is not in use, so the time is not that of the default path.")
        return decoder

    def tokens(self, count: int) -> list[int]:
        return torch.randint(len(self.tokenizer), (count,), generator=torch.Generator().manual_seed(0)).tolist()

    def session(self, stepper: Stepper, batch_size: int = 1, *, stops: bool = False) -> Session:
        """Without `stops`, every answer has the full length."""
        codec = Codec(self.tokenizer, stop_token_ids=[])
        if not stops:
            codec.stop_token_ids = ()
        model, scheduler = SimpleNamespace(codec=codec, stepper=lambda _: stepper), Scheduler(self.backbone)
        return Session(Engine(model, lambda _: scheduler, stepper.sampler, batch_size))


def sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of the modules alone."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def check_graphs(launch: Launcher) -> None:
    if launch.device.type == "cuda" and not launch.records:
        raise RuntimeError("The CUDA graphs were not recorded, so the time is not that of the default path.")
