"""The FSDP2 strategy."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed import new_subgroups_by_enumeration
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_dlm import ranks
from lit_dlm.backbone.scaling.sequences import SequenceGroup
from lit_dlm.errors import require
from lit_dlm.storage import checkpoints
from lit_dlm.storage.checkpoints import Rows
from lit_dlm.storage.saving import Save
from lit_dlm.training.lightning_internals import connect_mesh


class FSDP(ModelParallelStrategy):
    """Divides weights, gradients and optimiser state among the ranks, layer by layer."""

    def __init__(self, shard_size: int | None = None, timeout_minutes: float = 30, ranks_per_sequence: int = 1) -> None:
        """
        Args:
            shard_size: The ranks that share one copy of the model. By default those of a node, so that only
                gradients cross between nodes.
            timeout_minutes: How long a rank waits for the others in a step.
            ranks_per_sequence: So many ranks take the same examples, and split their tokens and attention heads.
        """
        require(shard_size is None or shard_size >= 1, f"shard_size must be at least 1, not {shard_size}.")
        require(timeout_minutes > 0, f"timeout_minutes must be positive, not {timeout_minutes}.")
        require(ranks_per_sequence >= 1, f"ranks_per_sequence must be at least 1, not {ranks_per_sequence}.")
        self.ranks_per_sequence = ranks_per_sequence
        self.sequence_group: SequenceGroup | None = None
        self._shard_size, self._patience = shard_size, timedelta(minutes=timeout_minutes)
        super().__init__(timeout=self._patience)

    @property
    def shard_size(self) -> int:
        return self._shard_size or self.num_processes

    def setup_environment(self) -> None:
        copies, left_over = divmod(self.world_size, self.shard_size)
        require(not left_over, f"shard_size {self.shard_size} does not divide the {self.world_size} ranks.")
        size = self.ranks_per_sequence
        require(not self.world_size % size, f"ranks_per_sequence {size} does not divide the {self.world_size} ranks.")
        connect_mesh(self, lambda: self._mesh(copies))
        if size > 1 and self.sequence_group is None:
            group, _ = new_subgroups_by_enumeration(
                torch.arange(self.world_size).view(-1, size).tolist(), self._patience
            )
            self.sequence_group = SequenceGroup(group.group_name, size, self.global_rank % size)

    def _mesh(self, copies: int) -> DeviceMesh:
        if copies == 1:
            return init_device_mesh(self.root_device.type, (self.shard_size,), mesh_dim_names=("shard",))
        # The groups that `init_device_mesh` makes would have torch's own timeout.
        grid = torch.arange(self.world_size).view(copies, self.shard_size)
        groups = [new_subgroups_by_enumeration(lines.tolist(), self._patience)[0] for lines in (grid.T, grid)]
        return DeviceMesh.from_group(groups, self.root_device.type, grid, mesh_dim_names=("replicate", "shard"))

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {
            "num_replicas": self.world_size // self.ranks_per_sequence,
            "rank": self.global_rank // self.ranks_per_sequence,
        }

    # A checkpoint has the structure that one device gives it, so that either resumes from the other's.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        Save(checkpoint, Path(self.broadcast(filepath)), self.shard_size).finish()

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            Path(filepath).unlink(missing_ok=True)
            checkpoints.remove_shards(Path(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        with ranks.together():  # one node may not see the files
            checkpoint = checkpoints.open_checkpoint(Path(checkpoint_path), verified=self.is_global_zero)
        current = self.lightning_module_state_dict()
        stored = checkpoint["state_dict"]
        checkpoint["state_dict"] = {name: _own_rows(value, current.get(name)) for name, value in stored.items()}
        for optimizer, saved in zip(self.optimizers, checkpoint.get("optimizer_states", []), strict=False):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for index, state in saved["state"].items():
                state.update({name: _own_rows(value, weights[index]) for name, value in state.items()})
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        self.lightning_module.load_state_dict(checkpoint["state_dict"], strict=strict)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)


def _own_rows(stored: Any, like: Tensor | None) -> Any:
    """A stored tensor, sharded as `like` is. Each rank reads only its own rows."""
    if not (isinstance(like, DTensor) and isinstance(stored, Tensor | Rows) and stored.shape == like.shape):
        return checkpoints.assemble(stored)
    mesh = like.device_mesh
    size = -(-len(like) // mesh.size(mesh.ndim - 1))
    start = size * mesh.get_local_rank("shard")
    rows = stored[start : start + size].to(like.device, copy=True)
    return DTensor.from_local(rows, mesh, like.placements, shape=like.shape, stride=like.stride())
