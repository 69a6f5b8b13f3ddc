# Efficient-DLM, Fig. 3.
title: Block size in training and in decoding
base: tiny/block_dlm_study
seeds: [0, 1, 2]
set:
  test.data.batch_size: 128
grid:
  model.block_size: [4, 8, 16]
  model.sampler.block_size: [2, 4, 8, 16]
figure: {kind: heatmap}
