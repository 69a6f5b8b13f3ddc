"""A module whose weights FSDP2 has divided among the ranks, and the ways to see them whole."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from lit_dlm import ranks


class ShardPlan(NamedTuple):
    """All other weights form the root, which is gathered for a whole pass and computes in its own precision.

    A module whose weights are also used outside `forward` lists those methods in its attribute `entry_points`.
    """

    layers: Sequence[nn.Module]  # each is gathered only while it runs
    whole: Sequence[nn.Module] = ()  # frozen, and kept on every rank


def shard(
    root: nn.Module,
    plan: ShardPlan,
    mesh: DeviceMesh,
    *,
    prepare: Callable[[nn.Module], None],
    compute_dtype: torch.dtype | None,
) -> None:
    """`prepare` gives a part's weights their dtype. It is called a layer at a time, so that no rank holds all."""
    # The residual stream stays in the precision that it has without sharding.
    policy = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in plan.layers:
        prepare(layer)
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    prepare(root)
    fully_shard(root, mesh=mesh, ignored_params={weight for part in plan.whole for weight in part.parameters()})
    for unit in _units(root):
        for name in _entry_points(unit):
            register_fsdp_forward_method(unit, name)


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule)


def own_class(module: nn.Module) -> type:
    """Sharding swaps a module's class for a subclass."""
    return next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule))


@contextmanager
def unsharded(root: nn.Module) -> Iterator[None]:
    """All ranks enter. Inside, each has a plain module that it may run as often as it likes, or not at all."""
    with ExitStack() as restore:
        for unit in _units(root):
            unit.unshard()
            restore.callback(unit.reshard)
            # FSDP's hooks record each pass and prefetch by that record, so the ranks must not differ in it.
            attributes = vars(unit)
            hooks = {name: attributes[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
            wrappers = {name: attributes.pop(name) for name in _entry_points(unit) if name in attributes}
            attributes.update({name: OrderedDict() for name in hooks})
            restore.callback(attributes.update, hooks | wrappers)
        yield


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def state_on_first_rank(module: nn.Module, without: tuple[str, ...] = ()) -> Mapping[str, Tensor] | None:
    """The state dict, `without` the names that start so.

    If the module is sharded all ranks must ask, and only rank 0 gets it, on the host.
    """
    state: dict[str, Any] = module.state_dict(keep_vars=is_sharded(module))
    state = {name: tensor for name, tensor in state.items() if not name.startswith(without)}
    if not is_sharded(module):
        return state
    copies = {}  # by identity, so that tied weights stay one
    for key, tensor in {id(tensor): tensor for tensor in state.values()}.items():
        gathered = whole(tensor).detach()
        if ranks.rank() == 0:
            copies[key] = gathered.cpu() if isinstance(tensor, DTensor) else gathered
    return {name: copies[id(tensor)] for name, tensor in state.items()} if ranks.rank() == 0 else None


def _units(root: nn.Module) -> list[Any]:
    return [module for module in root.modules() if is_sharded(module)]


def _entry_points(module: nn.Module) -> Sequence[str]:
    return getattr(module, "entry_points", ())
