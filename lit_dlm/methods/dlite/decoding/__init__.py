"""Speculative decoding with a drafter: chains of drafts, and trees."""

from lit_dlm.methods.dlite.decoding.sampler import DraftSampler as DraftSampler
