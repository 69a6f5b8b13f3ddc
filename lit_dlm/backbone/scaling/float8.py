"""The layers' matmuls in float8 while training, through torchao."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from lit_dlm.backbone.linear import Linear
from lit_dlm.errors import require

MULTIPLE = 16  # of a matrix's sides, for the tensor cores


def train_in_float8(layers: nn.Module, device: torch.device) -> None:
    """Scales are for each tensor, and found anew in each pass. The weights keep their names and their dtype."""
    require(find_spec("torchao"), "model.float8 needs torchao: pip install '.[float8]'.")
    is_real = device.type == "cuda"
    require(
        not is_real or torch.cuda.get_device_capability(device) >= (8, 9),
        "model.float8 needs a GPU of compute capability 8.9 or more, such as an H100.",
    )
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def suits(module: nn.Module, _: str) -> bool:
        return isinstance(module, Linear) and not (module.in_features % MULTIPLE or module.out_features % MULTIPLE)

    # A pass has any number of tokens, which is the inner size of the weights' gradient.
    config = Float8LinearConfig(emulate=not is_real, pad_inner_dim=True)
    with torch.random.fork_rng(devices=[]):
        convert_to_float8_training(layers, module_filter_fn=suits, config=config)
    converted = [module for module in layers.modules() if isinstance(module, _in_training_only().__base__)]  # type: ignore[arg-type]
    require(converted, f"model.float8 found no matrix whose sides are multiples of {MULTIPLE}.")
    for module in converted:
        module.__class__ = _in_training_only()


@cache
def _in_training_only() -> type[nn.Linear]:
    from torchao.float8.float8_linear import Float8Linear

    class TrainsInFloat8(Float8Linear):
        """Validation, samples and a teacher's passes see the model as it will be saved."""

        def forward(self, x: Tensor) -> Tensor:
            # No scale can be found for no rows.
            return super().forward(x) if torch.is_grad_enabled() and x.numel() else nn.Linear.forward(self, x)

    return TrainsInFloat8
