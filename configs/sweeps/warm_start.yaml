# Sigma, Table 5.
title: Sigma from an autoregressive or a masked diffusion model
base: tiny/sigma_study
set:
  test.data.batch_size: 128
  data.limit: 256
grid:
  start:
    autoregressive: {}
    BlockDLM: {model.backbone: configs/tiny/block_dlm_study.yaml}
  steps:  # with score temperatures at which the steps do not overshoot
    4: {model.sampler.steps: 4, model.sampler.score_temperature: 0.8}
    16: {model.sampler.steps: 16}
measures: [accuracy, val/bound]
figure: {kind: bars}
