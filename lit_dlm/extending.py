"""What a method outside this package is built from. See "Adding a method" in the manual."""

from lit_dlm.backbone.kv.cache import KVCache, Segment, lay_out_segments
from lit_dlm.backbone.layout import Layout
from lit_dlm.costs.method import Costs
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.engine.row import Row
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.methods.base import Method
from lit_dlm.methods.exporting import Export, causal_export
from lit_dlm.methods.next_token import next_token_log_likelihoods
from lit_dlm.training.distributed.sharding import ShardPlan

__all__ = [
    "Batch",
    "Costs",
    "Documents",
    "Export",
    "KVCache",
    "Layout",
    "Method",
    "Row",
    "Segment",
    "ShardPlan",
    "Stepper",
    "causal_export",
    "lay_out_segments",
    "next_token_log_likelihoods",
]
