"""A method that trains weights of its own around a frozen model, which it names and does not store."""

import logging
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from lit_dlm.backbone.families import as_target, undecodable
from lit_dlm.backbone.layout import Layout
from lit_dlm.data.batching.batch import Documents
from lit_dlm.errors import UserError, require
from lit_dlm.methods.base import Method
from lit_dlm.methods.next_token import next_token_log_likelihoods
from lit_dlm.storage import formats
from lit_dlm.storage.fingerprint import fingerprint_weights
from lit_dlm.storage.foreign.base import ANY_BACKBONE
from lit_dlm.storage.settings import import_class
from lit_dlm.storage.sources import ModelName, open_source
from lit_dlm.training.distributed.fsdp import FSDP
from lit_dlm.training.lightning_internals import has_trainer

log = logging.getLogger(__name__)


class AroundFrozenModel(Method):
    """`self.backbone` is the frozen target. `score` and `embed` are the target's."""

    model_settings = ("target", "backbone")
    splits_sequences = False
    free_settings = (*Method.free_settings, "shard_target")
    saved_if_changed = (*Method.saved_if_changed, "shard_target")

    def __init__(
        self, target: ModelName, *, backbone: ModelName | None = None, shard_target: bool = False, **kwargs: Any
    ) -> None:
        """
        Args:
            target: The frozen model. A saved one remembers it; name it again if it has moved.
            backbone: A saved model of this method to start from.
            shard_target: Under FSDP, divide the target among the ranks too. Then nothing decodes during training.
        """
        require(kwargs.get("lora") is None, "The target is frozen, so lora does not apply.")
        saved = None if backbone is None else open_source(backbone)
        require_target(target, saved)
        if saved is not None:
            require(saved.refers_to, f"{saved} was not trained for a target. If it is the target, set model.target.")
            if isinstance(target, str) and target == (saved.method or {})["init_args"]["target"]:
                target = _find(target, saved.name)
        source = open_source(target)
        method, settings = (source.method or {}).get("class_path", ""), (source.method or {}).get("init_args", {})
        require(
            not method.startswith("lit_dlm.")
            or cast(type[Method], import_class(method, trust_classes=False)).is_autoregressive_with(settings),
            f"{source} is a {method}, which cannot be a target: it does not decode token by token.",
        )
        require(
            settings.get("has_autoregressive_mode") is not False,
            f"{source} cannot be a target: it has no autoregressive head.",
        )
        with as_target():
            super().__init__(source, **kwargs)
        self.shard_target = shard_target
        self.backbone.requires_grad_(False)
        self.target = source.name
        self.backbone_name = self._stored_as = None if saved is None else saved.name
        self.refers_to = fingerprint_weights(self.backbone.transformer.state_dict())
        self.stored_weights = {} if saved is None else saved.method_weights()
        #: Those of `backbone`, as JSON.
        self.saved_settings: dict[str, Any] = saved.method["init_args"] if saved and saved.method else {}
        self.start_fingerprint = self.refers_to + fingerprint_weights(self.stored_weights)
        if saved is not None:
            is_its_own = saved.refers_to in (self.refers_to, ANY_BACKBONE)
            require(is_its_own, f"{saved} was trained for another target than {source}.")

    def log_likelihoods(self, context: list[int], continuations: list[list[int]]) -> Tensor:  # type: ignore[override]
        if not self.backbone.obstacle:
            return next_token_log_likelihoods(self.backbone, context, continuations)
        # Continuations cannot share a recurrent state, so each reads the context again.
        texts = [context + continuation for continuation in continuations]
        documents = Documents.from_lists(texts, [[False] * len(text) for text in texts])
        scored = (documents.positions >= len(context)).nonzero()[:, 0]
        hidden = self.backbone(documents.token_ids, Layout.causal(documents.positions), scored - 1)
        losses = self.backbone.cross_entropy(hidden, documents.token_ids[scored])
        return -torch.stack([part.sum() for part in losses.split([len(tail) for tail in continuations])])

    def decoding_obstacle(self) -> str | None:
        if self.backbone.obstacle:
            return undecodable(self.backbone.transformer.config, self.backbone.obstacle)
        will_shard = self._has_fsdp() and self.trainer.state.fn in ("fit", "validate")
        if self.shard_target and (will_shard or self.backbone.is_sharded):
            return "With shard_target no rank holds the whole target, so it cannot decode. The saved model can."
        return None

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.shard_target and not self._has_fsdp():
            log.warning("shard_target needs FSDP (configs/trainer/fsdp.yaml), so the target stays whole.")
        if obstacle := self.decoding_obstacle():
            log.info(f"There will be no samples. {obstacle}")

    def _has_fsdp(self) -> bool:
        return has_trainer(self) and isinstance(self.trainer.strategy, FSDP)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        state = checkpoint["state_dict"]
        checkpoint["state_dict"] = {name: state[name] for name in state if not name.startswith(formats.BACKBONE_PREFIX)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        checkpoint["state_dict"] |= self.backbone.state_dict(prefix="backbone.")


def require_target(target: object, saved: object) -> None:
    """Some layouts of other programs do not say what their drafter was trained for."""
    cause = f"{saved} does not name its target" if saved else "There is no target"
    require(target != "", f"{cause}: give it with --model.target, or in Python with target=.")


def _find(target: str, saved: str) -> str:
    """A relative path is first looked for above the saved model, so that a copied folder of runs still loads."""
    for folder in Path(saved).resolve().parents:
        if (folder / target).exists():
            return str(folder / target)
    try:
        open_source(target)
    except UserError as error:
        raise UserError(f"{saved} needs its target. If that has moved, set model.target. {error}") from error
    return target
