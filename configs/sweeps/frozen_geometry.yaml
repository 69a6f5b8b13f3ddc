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
  steps:  # with score temperatures at which the steps do not overshoot
    4: {model.sampler.steps: 4, model.sampler.score_temperature: 0.8}
    16: {model.sampler.steps: 16}
measures: [accuracy, val/bound]
figure: {kind: bars}
