"""One tiny model of each method, and each way of decoding, for what must hold of them all."""

import torch

from examples.two_ahead import TwoAhead
from lit_dlm import Autoregressive, BlockDLM, LoRA, PDDStudent, Sampler
from lit_dlm.methods.block_dlm import CausalPrefix, EntropySampler, SelfSpeculativeSampler, ThresholdSampler
from lit_dlm.methods.dlite import DraftSampler, MarkovHead
from lit_dlm.methods.pdd import StudentSampler
from lit_dlm.methods.sigma import DiffusionSampler, SpeculativeSampler
from tests.methods.dlite.drafters import drafter_for
from tests.methods.sigma.models import sigma_model
from tests.tiny import tiny

ONE_LAYER = {"num_hidden_layers": 1}  # compiling takes time in proportion


def student(folder, config=None, **settings):
    sigma_model(config=config).save(folder / "teacher")
    model = PDDStudent(str(folder / "teacher"), steps=2, fine_steps=4, lora=LoRA(2), head_size=8, **settings)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


METHODS = {
    "autoregressive": lambda folder, config=None, **more: tiny(Autoregressive, config=config, **more),
    "block_dlm": lambda folder, config=None, **more: tiny(BlockDLM, config=config, block_size=4, **more),
    "sigma": lambda folder, config=None, **more: sigma_model(config=config, **more),
    "pdd": student,
    "dlite": lambda folder, config=None, **more: drafter_for(folder, config=config, feature_count=1, layers=1, **more)[
        0
    ],
}
EXAMPLE = {"example": lambda folder, config=None, **more: tiny(TwoAhead, config=config, **more)}

DECODERS = {
    "autoregressive": ("autoregressive", {}, Sampler(temperature=1, top_k=9, top_p=0.9)),
    "block_dlm": ("block_dlm", {}, ThresholdSampler(threshold=0.12)),
    "sigma": ("sigma", {}, DiffusionSampler(steps=2, guidance=2, score_temperature=0.95)),
    "self-speculation": ("sigma", {}, SpeculativeSampler(temperature=1)),
    "pdd": ("pdd", {}, StudentSampler()),
    "dlite": ("dlite", {}, DraftSampler(temperature=1, prompt_match=1)),
    "dlite with history": ("dlite", {"history": 5, "head": MarkovHead(4)}, DraftSampler()),
    "dlite with a tree": ("dlite", {"history": 5}, DraftSampler(temperature=1, tree=5, prompt_match=1)),
    "example": ("example", {}, Sampler(temperature=1)),
}
CAUSAL = {"attention": CausalPrefix()}
#: The quick suite has no time for these. In the slow one, they meet the engine's main tests of `DECODERS`.
SLOW_DECODERS = {
    "causal blocks": ("block_dlm", CAUSAL, ThresholdSampler(threshold=0.12)),
    "sliding blocks": ("block_dlm", CAUSAL, EntropySampler(max_entropy=4, sliding=True)),
    "two passes": ("block_dlm", CAUSAL, SelfSpeculativeSampler(temperature=1)),
    "one pass": ("block_dlm", CAUSAL, SelfSpeculativeSampler(temperature=1, one_pass=True)),
    "one pass with adapters": ("block_dlm", CAUSAL | {"draft_rank": 2}, SelfSpeculativeSampler(one_pass=True)),
    "sigma in one pass": ("sigma", {}, SpeculativeSampler(temperature=1, one_pass=True)),
}


def decoder(name, folder, config=None):
    method, settings, sampler = (DECODERS | SLOW_DECODERS)[name]
    return (METHODS | EXAMPLE)[method](folder, config, sampler=sampler, **settings).eval()
