# Efficient-DLM, Fig. 2(e).
title: Drift from the autoregressive weights
base: tiny/block_dlm_study
set:
  test.data.batch_size: 128
  model.masking: UniformMasking
  trainer.callbacks: [WeightDrift, BlockPositions]
grid:
  attention:
    bidirectional: {model.attention: Bidirectional, model.attention.canvas: 40}
    noisy prefix: {model.attention: NoisyPrefix}
    clean prefix: {model.attention: CleanPrefix}
measures:
  - weight_drift/attention/layer=0
  - weight_drift/attention/layer=1
  - weight_drift/attention/layer=2
figure: {kind: profile, y: weight_drift/attention/layer=}
