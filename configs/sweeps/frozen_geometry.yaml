# Sigma, Table 22: fine-tuning a Sigma, here by further steps on the same task.
title: Frozen geometry in fine-tuning
base: tiny/sigma_study
set:
  test.data.batch_size: 128
  data.limit: 256
  model.backbone: configs/tiny/sigma_study.yaml
  trainer.max_steps: 200
grid:
  model.freeze_geometry: [true, false]
  model.sampler.steps: [4, 16]
measures: [accuracy, val/bound]
figure: {kind: bars}
