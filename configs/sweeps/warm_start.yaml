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
  model.sampler.steps: [4, 16]
measures: [accuracy, val/bound]
figure: {kind: bars}
