"""The settings of the decoder's kernels."""

from dataclasses import dataclass
from pathlib import Path

from lit_dlm_kernels.decoder.tiles import TABLE


@dataclass(frozen=True)
class Options:
    """How the kernels are launched.

    Args:
        triton_matmuls: False leaves every matmul to cuBLAS, whose bits depend on the width of a pass.
        overlap: Dependent launch, on sm_90 and later: a kernel starts while the one before it still runs.
        prefetch: With `overlap`, the 128-byte lines of each row of weights that go to L2 during that wait.
        key_splits: Into how many parts attention cuts a row's keys. By default enough to fill the GPU, up to 16.
        tile_table: The JSON file of tuned tiles.
    """

    triton_matmuls: bool = True
    overlap: bool = False
    prefetch: int = 8
    key_splits: int | None = None
    tile_table: Path = TABLE

    def __post_init__(self) -> None:
        if self.prefetch not in (0, 1, 2, 4, 8, 16, 32):
            raise ValueError(f"prefetch must be 0 or a power of two up to 32, not {self.prefetch}.")
        if self.key_splits not in (None, 1, 2, 4, 8, 16, 32):
            raise ValueError(f"key_splits must be a power of two up to 32, not {self.key_splits}.")
