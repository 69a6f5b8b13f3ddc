"""A method that trains weights of its own around a frozen model, which it names and does not store."""

from pathlib import Path
from typing import Any

from torch import Tensor

from lit_dlm.errors import UserError, require
from lit_dlm.methods.base import Method
from lit_dlm.methods.next_token import next_token_log_likelihoods
from lit_dlm.storage import formats
from lit_dlm.storage.fingerprint import fingerprint_weights
from lit_dlm.storage.foreign.base import ANY_BACKBONE
from lit_dlm.storage.settings import import_class
from lit_dlm.storage.sources import ModelName, open_source


class AroundFrozenModel(Method):
    """`self.backbone` is the frozen target. `score` and `embed` are the target's."""

    model_settings = ("target", "backbone")

    def __init__(self, target: ModelName, *, backbone: ModelName | None = None, **kwargs: Any) -> None:
        """
        Args:
            target: The frozen model. A saved one remembers it; name it again if it has moved.
            backbone: A saved model of this method to start from.
        """
        require(kwargs.get("lora") is None, "The target is frozen, so lora does not apply.")
        saved = None if backbone is None else open_source(backbone)
        require_target(target, saved)
        if saved is not None:
            require(saved.refers_to, f"{saved} was not trained for a target. If it is the target, set model.target.")
            if isinstance(target, str) and target == (saved.method or {})["init_args"]["target"]:
                target = _find(target, saved.name)
        source = open_source(target)
        method = (source.method or {}).get("class_path", "")
        require(
            not method.startswith("lit_dlm.") or import_class(method, trust_classes=False).has_autoregressive_mode,  # type: ignore[attr-defined]
            f"{source} is a {method}, which cannot be a target: it does not decode token by token.",
        )
        super().__init__(source, **kwargs)
        self.backbone.requires_grad_(False)
        self.target = source.name
        self.backbone_name = self._stored_as = None if saved is None else saved.name
        self.refers_to = fingerprint_weights(self.backbone.transformer.state_dict())
        self.stored_weights = {} if saved is None else saved.method_weights()
        self.start_fingerprint = self.refers_to + fingerprint_weights(self.stored_weights)
        if saved is not None:
            is_its_own = saved.refers_to in (self.refers_to, ANY_BACKBONE)
            require(is_its_own, f"{saved} was trained for another target than {source}.")

    def log_likelihoods(self, context: list[int], continuations: list[list[int]]) -> Tensor:  # type: ignore[override]
        return next_token_log_likelihoods(self.backbone, context, continuations)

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
