# Efficient-DLM, Fig. 9.
title: The confidence threshold
base: tiny/block_dlm_study
seeds: [0, 1, 2]
set:
  test.data.batch_size: 128
grid:
  model.sampler.threshold: [1.0, 0.9, 0.7, 0.5, 0.3, 0.0]
figure: {x: tpf}
