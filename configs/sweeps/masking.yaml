# Efficient-DLM, Table 2.
title: Position-dependent masking
base: tiny/block_dlm_study
seeds: [0, 1, 2]
set:
  test.data.batch_size: 128
  model.sampler: FixedCountSampler
grid:
  masking:
    uniform: {model.masking: UniformMasking}
    λ = 0.25: {model.masking.half_life: 0.25}
    λ = 0.1: {model.masking.half_life: 0.1}
    λ = 0.05: {model.masking.half_life: 0.05}
    rightmost: {model.masking: RightmostMasking}
  model.sampler.tokens_per_step: [1, 2, 4]
figure: {kind: bars}
