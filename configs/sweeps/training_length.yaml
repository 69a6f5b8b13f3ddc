# Efficient-DLM, Fig. 8.
title: The frontier against the length of training
base: tiny/block_dlm_study
set:
  test.data.batch_size: 128
grid:
  trainer.max_steps: [125, 250, 500]
  model.sampler.threshold: [1.0, 0.9, 0.7, 0.5, 0.3, 0.0]
measures: [accuracy, tpf, val/bound]
figure: {x: tpf}
