"""What a method outside this package is built from. See "Adding a method" in the manual."""

from lit_dlm.backbone.decoders import Decoder
from lit_dlm.backbone.kv.cache import KVCache, Pass, Segment, lay_out_segments
from lit_dlm.backbone.kv.paged import PagedCache
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.linear import Linear
from lit_dlm.backbone.losses import cross_entropy, kl_divergence, map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.backbone.plain import separate_layers
from lit_dlm.backbone.scaling.fused_loss import Loss, Product, fused_loss
from lit_dlm.backbone.scaling.matmuls import compute_dtype, linear_in_fp32
from lit_dlm.backbone.scaling.sequences import OwnRows, own_rows
from lit_dlm.backbone.transfer import int_tensor, upload
from lit_dlm.costs.method import Costs
from lit_dlm.costs.work import Weights, Work
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.data.chat.codec import MASK_TOKEN
from lit_dlm.engine.row import NOT_FINITE, Row, unless_not_finite
from lit_dlm.engine.sampler import draw_tokens
from lit_dlm.engine.stepping.choosing import Chooser
from lit_dlm.engine.stepping.lasting import LastingStepper, NextTokenStepper
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.engine.stepping.stopwatch import Stopwatch
from lit_dlm.engine.stepping.tree import Tree
from lit_dlm.engine.stepping.verify import NO_DRAFT, read_verified, verify
from lit_dlm.errors import require
from lit_dlm.evaluation.metrics import Fraction, perplexity
from lit_dlm.evaluation.spectra import principal_components, variance_shares_if_random
from lit_dlm.methods.base import Method
from lit_dlm.methods.exporting import Export, causal_export
from lit_dlm.methods.frozen import AroundFrozenModel
from lit_dlm.methods.next_token import next_token_log_likelihoods
from lit_dlm.methods.shared.blocks import Answers, Blocks
from lit_dlm.methods.shared.clean_stream import CachedCleanStream, clean_stream
from lit_dlm.methods.shared.noise import stratified_uniform
from lit_dlm.methods.shared.speculation import SelfSpeculativeStepper
from lit_dlm.seeds import seeded_generator
from lit_dlm.storage.settings import SAVED_IF_CHANGED, to_json
from lit_dlm.storage.sources import ModelName
from lit_dlm.training.distributed.sharding import ShardPlan, is_sharded, own_class, whole
from lit_dlm.training.lightning_internals import has_trainer
from lit_dlm.training.optimizer import Optimizer

__all__ = [
    "MASK_TOKEN",
    "NOT_FINITE",
    "NO_DRAFT",
    "SAVED_IF_CHANGED",
    "Answers",
    "AroundFrozenModel",
    "Backbone",
    "Batch",
    "Blocks",
    "CachedCleanStream",
    "Chooser",
    "Costs",
    "Decoder",
    "Documents",
    "Export",
    "Fraction",
    "KVCache",
    "LastingStepper",
    "Layout",
    "Linear",
    "Loss",
    "Method",
    "ModelName",
    "NextTokenStepper",
    "Optimizer",
    "OwnRows",
    "PagedCache",
    "Pass",
    "Product",
    "Row",
    "Segment",
    "SelfSpeculativeStepper",
    "ShardPlan",
    "Stepper",
    "Stopwatch",
    "Tree",
    "Weights",
    "Work",
    "causal_export",
    "clean_stream",
    "compute_dtype",
    "cross_entropy",
    "draw_tokens",
    "fused_loss",
    "has_trainer",
    "int_tensor",
    "is_sharded",
    "kl_divergence",
    "lay_out_segments",
    "linear_in_fp32",
    "map_chunks",
    "next_token_log_likelihoods",
    "own_class",
    "own_rows",
    "perplexity",
    "principal_components",
    "read_verified",
    "require",
    "seeded_generator",
    "separate_layers",
    "stratified_uniform",
    "to_json",
    "unless_not_finite",
    "upload",
    "variance_shares_if_random",
    "verify",
    "whole",
]
