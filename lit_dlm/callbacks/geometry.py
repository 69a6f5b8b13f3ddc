"""Where a continuous model's tokens lie, and how it noises them."""

from typing import Any, Protocol, runtime_checkable

import torch
from lightning import Trainer
from torch import Tensor

from lit_dlm.callbacks.projector import log_embeddings
from lit_dlm.callbacks.reporting import log_figure, log_scalars, plot_by_index
from lit_dlm.callbacks.study import Study
from lit_dlm.errors import require
from lit_dlm.evaluation.spectra import principal_components, variance_shares_if_random
from lit_dlm.methods.base import Method
from lit_dlm.training.distributed.sharding import own_class

QUANTILES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
INTERVALS = 20


@runtime_checkable
class HasLatentEmbeddings(Protocol):
    def latent_embeddings(self) -> tuple[Tensor, Tensor]:
        """On the host: the table [V, d], and the distances from a sample of its rows to their nearest neighbours."""


@runtime_checkable
class HasNoiseSchedule(Protocol):
    def noise_levels(self, t: Tensor) -> Tensor:
        """γ(t) = −log SNR at each of these times from 0 to 1, on the host."""


class EmbeddingGeometry(Study):
    """The principal variances of the latent embeddings and their nearest neighbours, and the projector's files.

    Each token counts as often as it occurs in the validation data's answers.
    """

    def __init__(self, tokens: int = 10_000) -> None:
        """
        Args:
            tokens: How many of the vocabulary's leading tokens the figure and the projector show.
        """
        require(tokens >= 1, f"tokens must be at least 1, not {tokens}.")
        self.tokens = tokens

    def claims(self) -> list[str]:
        return ["the tags geometry/"]

    def check(self, module: Method) -> None:
        require(isinstance(module, HasLatentEmbeddings), f"{own_class(module).__name__} has no latent embeddings.")

    def measure(self, trainer: Trainer, module: Method) -> None:
        assert isinstance(module, HasLatentEmbeddings)
        with module.decodable():
            if not trainer.is_global_zero:
                return
            table, distances = module.latent_embeddings()
        if not table.isfinite().all():  # training reports that
            return
        use = module.data.val_documents().count_supervised(len(table))
        of_variance, directions = principal_components(table, use)
        shares = dict(enumerate(of_variance.tolist(), 1))
        quantiles = dict(zip(QUANTILES, distances.quantile(torch.tensor(QUANTILES)).tolist(), strict=True))
        log_scalars(
            trainer,
            {f"geometry/variance_share/component={index}": share for index, share in shares.items()}
            | {f"geometry/neighbour_distance/quantile={level}": distance for level, distance in quantiles.items()},
        )
        shown = table[: min(self.tokens, len(module.tokenizer))]

        def draw(plane: Any, spectrum: Any, neighbours: Any) -> None:
            sizes = 1 + 60 * (use[: len(shown)] / use.max()).sqrt()
            plane.scatter(*(shown.double() @ directions[:, [0, 1]]).T, s=sizes, alpha=0.5, linewidths=0)
            plane.set(xlabel="component 1", ylabel="component 2", aspect="equal", xlim=(-1.1, 1.1), ylim=(-1.1, 1.1))
            plot_by_index(spectrum, shares, "principal component", "share of the variance")
            if_random = variance_shares_if_random(use, len(shares))
            spectrum.plot(list(shares), if_random, color="grey", linestyle="--", label="random points, used as often")
            spectrum.legend()
            neighbours.hist(distances.numpy(), bins=50, range=(0, max(1.5, float(distances.max()))))
            neighbours.set(xlabel="distance to the nearest neighbour", ylabel="tokens")

        log_figure(trainer, "geometry/figure", 3, draw)
        texts = [module.codec.decode([token], special_tokens=True) for token in range(len(shown))]
        log_embeddings(trainer, shown, texts)


class NoiseSchedule(Study):
    """The learned γ(t)."""

    def claims(self) -> list[str]:
        return ["the tags noise_schedule/"]

    def check(self, module: Method) -> None:
        require(isinstance(module, HasNoiseSchedule), f"{own_class(module).__name__} has no learned noise schedule.")

    def measure(self, trainer: Trainer, module: Method) -> None:
        assert isinstance(module, HasNoiseSchedule)
        times = [index / INTERVALS for index in range(INTERVALS + 1)]
        with module.decodable():
            levels = module.noise_levels(torch.tensor(times, dtype=torch.float64)).tolist()
        log_scalars(trainer, {f"noise_schedule/gamma/t={t}": gamma for t, gamma in zip(times, levels, strict=True)})

        def draw(axes: Any) -> None:
            axes.plot(times, levels, marker="o", markersize=3, label="learned")
            axes.plot([0, 1], [levels[0], levels[-1]], color="grey", linestyle="--", label="even in γ")
            axes.set(xlabel="t", ylabel="γ = −log SNR")
            axes.legend()

        log_figure(trainer, "noise_schedule/figure", 1, draw)
