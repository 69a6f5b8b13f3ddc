# Efficient-DLM, Fig. 6. It shares its run with weight_drift.yaml.
title: Early and late positions in the block
base: tiny/block_dlm_study
set:
  test.data.batch_size: 128
  model.masking: UniformMasking
  trainer.callbacks: [WeightDrift, BlockPositions]
grid:
  attention:
    clean prefix: {model.attention: CleanPrefix}
measures:
  - block_position/acceptance_step/position=1
  - block_position/acceptance_step/position=8
  - block_position/loss/position=1
  - block_position/loss/position=8
figure: {kind: profile, y: block_position/acceptance_step/position=}
