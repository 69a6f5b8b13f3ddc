"""A step of each paper config, at its own shapes, on the meta device: which matmuls it makes, and in which dtype."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers import AutoConfig, AutoModelForCausalLM

from lit_dlm import SigmaContinuous
from lit_dlm.cli.commands.plan import Plan
from lit_dlm.data.batching.batch import Documents
from lit_dlm.data.word_problems import build_tokenizer
from lit_dlm.storage.sources import Loaded
from tests.costs.published import SIZES, write_configs
from tests.tiny import ROOT, whole_batch

CONFIGS = sorted((ROOT / "configs" / "paper").glob("*.yaml"))


class Matmuls(TorchDispatchMode):
    """Counts their FLOPs, and notes each copy to the device that would make the host wait. A read of it raises."""

    def __init__(self, vocab_size):
        super().__init__()
        self.vocab_size, self.by_dtype, self.to_vocabulary, self.waits = vocab_size, Counter(), 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            self.waits += [] if kwargs.get("non_blocking") else [args[0].shape]
        if (name := operator.overloadpacket) in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            a, b = [x for x in args if isinstance(x, torch.Tensor)][-2:]
            self.by_dtype[a.dtype] += (flops := 2 * a.numel() * b.shape[-1])
            # Not the products with the latent's 16 dimensions.
            self.to_vocabulary += flops * (b.shape[-1] == self.vocab_size and a.shape[-1] > 16)
        else:
            assert name not in flop_registry or "attention" in str(name), name
        return result


@pytest.fixture
def autocast_on_meta(monkeypatch):
    """The meta device has no autocast, so it borrows the CPU's switch. A matmul that this misses counts as fp32."""

    def as_cpu(function):
        return lambda device_type="cuda", *a, **k: function(device_type.replace("meta", "cpu"), *a, **k)

    def casting(function):
        def cast(x):
            is_cast = isinstance(x, torch.Tensor) and x.is_floating_point() and torch.is_autocast_enabled("cpu")
            return x.bfloat16() if is_cast else x

        return lambda *args, **kwargs: function(*map(cast, args), **kwargs)

    for name in ("autocast", "amp.autocast", "is_autocast_enabled", "get_autocast_dtype", "amp.is_autocast_available"):
        owner = torch.amp if "." in name else torch
        monkeypatch.setattr(owner, name.split(".")[-1], as_cpu(getattr(owner, name.split(".")[-1])))
    monkeypatch.setattr(F, "linear", casting(F.linear))
    monkeypatch.setattr(torch, "einsum", casting(torch.einsum))


def on_meta(method, settings, backbone, monkeypatch):
    """The method as `fit` builds it, without what would read the weights."""
    for module in ("base", "frozen"):
        monkeypatch.setattr(f"lit_dlm.methods.{module}.fingerprint_weights", lambda _: "")
    monkeypatch.setattr(torch.Tensor, "std", lambda *_: torch.tensor(0.02, device="cpu"))
    monkeypatch.setattr(Loaded, "transformer", lambda *_: backbone)
    monkeypatch.setattr(Loaded, "method_weights", lambda self: self._method_weights)
    key = method.model_settings[0]
    given = {name: value for name, value in settings.items() if name in {*method.setting_names()} - {"torch_compile"}}
    with torch.device("meta"):
        start = SigmaContinuous(backbone, tokenizer=build_tokenizer()) if "nodes" in given else backbone
        model = method(**given | {key: start, "tokenizer": build_tokenizer()})
    for weight in model.backbone.parameters() if model.backbone.is_frozen else ():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    return model.train()


def logits_needed(model, batch):
    """How many rows of them for each token of one plain document, at most."""
    match type(model).__name__:
        case "BlockDLM":
            return 0.5
        case "SigmaContinuous":  # two heads, and a first estimate
            return 2 + model._draw(batch, model.cut(batch.whole))[0].self_conditioned.any()
        case "PDDStudent":  # its anchor, the teacher's two branches at each node, and two sides of two KLs
            return 1 + 2 * model.nodes + 4
    # The target's labels, and its distribution at each draft. The drafter's own head is narrow.
    return 1 + model.anchors * model.draft_length / len(batch.whole.token_ids)


@pytest.mark.slow_if(lambda path: path.stem != "sigma_3b")
@pytest.mark.usefixtures("autocast_on_meta")
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_little_is_in_fp32_no_logits_are_made_twice_and_the_host_never_waits(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_configs(tmp_path)
    planned = Plan.of(["--config", str(path)])
    method, settings = planned.model.method, vars(planned.model.costs.settings)
    sizes = SIZES[planned.model.lineage[-1]]
    with torch.device("meta"):
        backbone = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes))
    assert yaml.safe_load(path.read_text())["trainer"]["precision"] == "bf16-mixed"
    model, length = on_meta(method, settings, backbone, monkeypatch), planned.length
    documents = Documents(torch.full((length,), 20), torch.ones(length, dtype=torch.bool), torch.tensor([length]))
    stages = list(planned.model.costs.stages())
    if "teacher" in stages:
        with torch.device("meta"):
            model.teacher = model._network(model.recipe.teacher_window)

    for stage in stages:
        monkeypatch.setattr(method, "stage", stage, raising=False)
        with torch.autocast("meta", torch.bfloat16):
            with Matmuls(sizes["vocab_size"]) as forward:
                loss = model(whole_batch(documents))["loss"]
            with Matmuls(sizes["vocab_size"]) as backward:
                loss.backward()
        flops = forward.by_dtype + backward.by_dtype
        assert 1 - flops[torch.bfloat16] / flops.total() < 0.02
        assert forward.waits == backward.waits == []
        assert backward.to_vocabulary == 0 < forward.to_vocabulary
        per_token = forward.to_vocabulary / (2 * length * sizes["vocab_size"] * sizes["hidden_size"])
        assert per_token < 1.1 * logits_needed(model, whole_batch(documents))
