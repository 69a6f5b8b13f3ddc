# Efficient-DLM, Table 1, which has uniform masks.
title: Attention and token shift
base: tiny/block_dlm_study
seeds: [0, 1, 2]
set:
  test.data.batch_size: 128
  model.masking: UniformMasking
grid:
  model.token_shift: [true, false]
  attention:
    bidirectional: {model.attention: Bidirectional, model.attention.canvas: 40}
    noisy prefix: {model.attention: NoisyPrefix}
    clean prefix: {model.attention: CleanPrefix}
figure: {kind: bars}
