# Sigma, Table 8: without SUSReg the embeddings collapse to about 4 dimensions, and few steps lose more accuracy.
# Design: only SUSReg varies, on the tokens that are used, under the paper's own loss. Six dimensions for 66 tokens are
# as crowded as the paper's embeddings: one bit a dimension.
# For the paper: SUSReg raises the effective dimension, and gains more accuracy at 4 steps than at 32.
# Against it: the tokens spread, and the gain at 4 steps is no larger. If nothing collapses, the task cannot test the claim.
title: SUSReg on the tokens in use
base: tiny/sigma_paper_loss
seeds: [0, 1, 2]
set:
  model.latent_size: 6
  model.susreg.tokens: used
  data.batch_size: 16
  trainer.max_steps: 3000
  trainer.val_check_interval: 3000
  test.data.batch_size: 128
  data.limit: 256
grid:
  SUSReg:
    without: {model.susreg.weight: 0}
    with: {}
  steps:  # with score temperatures at which the steps do not overshoot
    4: {model.sampler.steps: 4, model.sampler.score_temperature: 0.8}
    32: {model.sampler.steps: 32, model.sampler.score_temperature: 0.4}
measures: [accuracy, val/bound, val/effective_dimension]
figure: {kind: bars}
