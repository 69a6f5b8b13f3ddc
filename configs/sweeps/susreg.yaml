# Sigma, Table 8.
title: SUSReg against the number of steps
base: tiny/sigma_study
seeds: [0, 1, 2]
set:
  test.data.batch_size: 128
  data.limit: 256
grid:
  SUSReg:
    without: {model.susreg.weight: 0}
    with: {}
  steps:  # with score temperatures at which the steps do not overshoot
    1: {model.sampler.steps: 1, model.sampler.score_temperature: 1.0}
    2: {model.sampler.steps: 2, model.sampler.score_temperature: 1.0}
    4: {model.sampler.steps: 4, model.sampler.score_temperature: 0.8}
    8: {model.sampler.steps: 8, model.sampler.score_temperature: 0.5}
    16: {model.sampler.steps: 16}
measures: [accuracy, val/bound, val/effective_dimension]
