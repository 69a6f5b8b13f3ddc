"""Runs and sweeps as DataFrames and figures."""

from lit_dlm.analysis.figures import Plot
from lit_dlm.analysis.runs import plot_curves, read_run
from lit_dlm.analysis.sweeps import SweepResults, read_sweep

__all__ = ["Plot", "SweepResults", "plot_curves", "read_run", "read_sweep"]
