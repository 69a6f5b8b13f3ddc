"""Two callbacks outside the package: one that measures, and one that changes a setting during training."""

from itertools import pairwise

from lightning import Trainer

from lit_dlm import DataModule
from lit_dlm.callbacks import Ablation, Problems, Study, log_scalars
from lit_dlm.extending import Method, require


class Stutter(Study):
    """The share of generated tokens that repeat the token before them, a common fault of parallel decoding."""

    def __init__(self, problems: int = 16) -> None:
        """
        Args:
            problems: How many validation problems to answer.
        """
        self.problems = Problems(problems, batch_size=16)

    def prepare(self, module: Method, data: DataModule) -> None:
        self.problems.load(module, data)

    def measure(self, trainer: Trainer, module: Method) -> None:
        prompts = [question.token_ids for question in self.problems.questions]
        with module.decodable():  # all ranks enter, since it gathers sharded weights
            if not trainer.is_global_zero:
                return
            answers = module.generate(prompts, seed=0, cuda_graphs=False)
        pairs = [pair for answer in answers for pair in pairwise(answer.token_ids)]
        if pairs:
            log_scalars(trainer, {"stutter": sum(first == second for first, second in pairs) / len(pairs)})


class AlternatingBlockSize(Ablation):
    """Trains with small and large blocks in turn."""

    def __init__(self, small: int = 2, large: int = 8, period: int = 1) -> None:
        """
        Args:
            small: The block size to start with.
            large: The other block size.
            period: For how many steps each holds.
        """
        require(period >= 1, f"period must be at least 1, not {period}.")
        # The schedule is the first cycle. Each value in it is checked before training starts.
        super().__init__("block_size", schedule={0: small, period: large})
        self.period = period

    def value_at(self, step: int) -> int:
        return super().value_at(step % (2 * self.period))
