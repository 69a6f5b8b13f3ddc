"""The base of every method's costs: next-token training, and the pieces that other losses are made of."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from lit_dlm.backbone.losses import logits_per_chunk
from lit_dlm.costs.architecture import Architecture
from lit_dlm.costs.work import Place, Role, Weights, Work
from lit_dlm.data.batching.batch import Documents
from lit_dlm.errors import require

# A method need not pass these on to `Method`.
SHARED_DEFAULTS = {"lora": None, "activation_checkpointing": False, "torch_compile": False}


class Costs:
    """A method overrides `weights` and `work`, and names its subclass in `Method.costs`. Draws count at their mean."""

    #: Settings that `work` divides by or builds from. Under `plan`, no constructor has checked them.
    counts: tuple[str, ...] = ()
    #: Whether nothing of the backbone trains but adapters, so that bf16-mixed holds it in bf16.
    freezes_backbone = False
    #: Among how many ranks a pass's tokens are split. It changes a rank's bytes, and not the pass's FLOPs.
    ranks_per_sequence = 1

    def __init__(
        self,
        settings: Mapping[str, Any],
        backbone: Architecture,
        stored: Mapping[str, Any],
        precision: str,
        device_type: str,
    ) -> None:
        """
        Args:
            settings: The arguments of the method's `__init__`.
            backbone: The model that it starts from.
            stored: The settings that this model was trained with, if lit_dlm trained it.
            precision: The Trainer's.
            device_type: Where it trains, such as "cuda".
        """
        self.settings = SimpleNamespace(**{**SHARED_DEFAULTS, **settings})
        self.backbone = backbone
        if self.settings.lora and self.settings.lora.adapters_only:
            self.freezes_backbone = True
        self.logits_per_chunk = logits_per_chunk(device_type)
        self.has_kernels = device_type == "cuda"
        self.compute_bytes = 4 if precision == "32-true" else 2
        self.backbone_bytes = 2 if self.freezes_backbone and precision == "bf16-mixed" else 4
        for name in self.counts:
            require(settings[name] is None or settings[name] >= 1, f"{name} must be at least 1, not {settings[name]}.")
        self.resolve(stored)

    def resolve(self, stored: Mapping[str, Any]) -> None:
        """Fill in the `settings` that the method takes from the model that it starts from."""

    def stages(self) -> dict[str, float]:
        """The parts of a run whose work differs, in order, with their shares of its steps."""
        return {"training": 1.0}

    def stage_at(self, progress: float) -> str:
        for stage, share in self.stages().items():
            if (progress := progress - share) < 0:
                return stage
        return stage

    def weights(self) -> list[Weights]:
        model, size = self.backbone, self.backbone_bytes
        rest_role: Role = "frozen" if self.freezes_backbone else "trained"
        role: Role = "frozen" if self.settings.lora else rest_role

        def of_layers(count: int, place: Place) -> list[Weights]:
            projections, adapters = count * model.projections, count * self._adapters
            return [
                Weights(projections, role, place, count, size, cast=projections * (size == 4)),
                Weights(count * model.layer_parameters - projections, rest_role, place, count, size),
                Weights(adapters, "trained", place, count, cast=adapters),
            ]

        rest = model.parameters - model.depth * model.layer_parameters
        return [
            *of_layers(model.depth - 1, "layers"),
            *of_layers(1, "root"),
            Weights(rest, rest_role, bytes_each=size),
        ]

    def work(self, documents: Documents, stage: str) -> Work:
        """Of training on these documents in one pass."""
        targets = len(documents.next_token_targets)
        return self.backbone_pass(len(documents.token_ids), targets, self.causal_pairs(documents)) + self.head(targets)

    # The pieces

    @staticmethod
    def causal_pairs(documents: Documents) -> int:
        """How many pairs of a query and a key causal attention meets in these documents."""
        return int((documents.lengths * (documents.lengths + 1)).sum()) // 2

    def backbone_pass(self, rows: float, outputs: float, pairs: float, *, gradient: bool = True) -> Work:
        """`outputs` of the rows go through the last MLP, and attention meets `pairs` of a query and a key."""
        model, layer = self.backbone, self.backbone.layer
        last_mlp = min(3 * layer.width * layer.intermediate / model.projections, 1)  # as a share of a layer
        through_layers = model.depth * rows - last_mlp * (rows - outputs)
        products = 2 * model.projections * through_layers
        attention = 4 * model.depth * layer.queries * pairs
        # Each rank of a split sequence still holds the pass's inputs and its results.
        whole = 3 * rows * layer.width * 4 * (self.ranks_per_sequence > 1)
        own_rows = rows / self.ranks_per_sequence
        own_outputs = outputs if self.ranks_per_sequence == 1 else own_rows
        passing = own_rows * layer.passing_bytes(self.compute_bytes, self.backbone_bytes)
        if not gradient:
            return Work(products + attention, passing_bytes=passing + whole)

        adapters = 2 * self._adapters * through_layers
        # The backward pass has a product for the input's gradient, and one for the weight's if that trains.
        flops = (2 if adapters else 3) * products + 3 * (adapters + attention)
        saved = own_rows * layer.saved_bytes(self.compute_bytes, self.backbone_bytes, adapted=bool(adapters))
        final_norm = own_outputs * layer.width * 3 * 4
        last = saved - (own_rows - own_outputs) * 4 * layer.intermediate * self.compute_bytes + final_norm
        if not self.settings.activation_checkpointing:
            return Work(flops, saved_bytes=(model.depth - 1) * saved + last + whole, passing_bytes=passing)
        # The last layer is not checkpointed. Its activations are gone before another's are made again.
        inputs = (model.depth - 1) * own_rows * layer.width * self.backbone_bytes
        checkpointed = Work(flops, saved_bytes=inputs + last + whole, passing_bytes=saved - last + passing)
        if self.settings.activation_checkpointing == "selective":
            # The compiler sees that no gradient needs the result of the layer's last matmul.
            outputs_kept = layer.matmul_outputs - layer.width * self.settings.torch_compile
            results = layer.queries + outputs_kept * (2 if adapters else 1)
            return checkpointed + Work(saved_bytes=(model.depth - 1) * own_rows * results * self.compute_bytes)
        # Repeating a layer stops before its last product, whose result no gradient needs.
        needed = model.projections + self._adapters - layer.width * layer.intermediate * (not adapters)
        repeated = (model.depth - 1) * 2 * needed * rows
        repeated += attention * (model.depth - 1) / model.depth
        return checkpointed + Work(repeated_flops=repeated)

    def head(self, rows: float, *, gradient: bool = True) -> Work:
        """A loss on the backbone's own logits."""
        trained = gradient and not self.freezes_backbone
        return self.logits(
            rows, self.backbone.width, gradient=gradient, trained=trained, kernel_tensors=1 if gradient else None
        )

    def logits(
        self,
        rows: float,
        inputs: int,
        *,
        gradient: bool = True,
        trained: bool = True,
        in_fp32: bool = False,
        tensors: int = 3,
        vocab_size: int | None = None,
        kernel_tensors: float | None = None,
    ) -> Work:
        """A `fused_loss` from `inputs` numbers to the vocabulary, whose formula in torch holds `tensors` chunks.

        `kernel_tensors` is that number for a Triton kernel under 16 bits, if there is one.
        """
        vocab_size, trains = vocab_size or self.backbone.vocab_size, gradient and trained
        chunk = min(rows, max(1, self.logits_per_chunk // vocab_size))
        flops, matrix = 2 * rows * inputs * vocab_size * (1 + gradient + trains), vocab_size * inputs
        has_kernel = self.has_kernels and self.compute_bytes < 4
        logits = 4 * vocab_size * chunk * ((has_kernel and kernel_tensors) or tensors)
        rounded = matrix * self.compute_bytes * (self.compute_bytes < 4 and self.backbone_bytes == 4)
        # The gradients wait for the backward pass, which scales a copy of them. In torch, each chunk has its own too.
        ready = 4 * matrix * trains + rows * inputs * self.compute_bytes * gradient
        of_chunk = 4 * matrix * (trains and chunk < rows and not self.has_kernels)
        return Work(flops, 0, flops * in_fp32, ready, max(ready, logits + rounded + of_chunk))

    def teacher_logits(self, rows: float, inputs: int, *, in_fp32: bool = False, vocab_size: int | None = None) -> Work:
        """They are made with each chunk of the student's, whose `tensors` count them."""
        flops = self.logits(rows, inputs, gradient=False, vocab_size=vocab_size).flops
        return Work(flops, fp32_flops=flops * in_fp32)

    @property
    def _adapters(self) -> int:
        """In one layer."""
        return self.settings.lora.rank * self.backbone.projection_sides if self.settings.lora else 0
