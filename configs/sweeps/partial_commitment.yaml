# Sigma, Table 14. Each row has the same nominal steps for a whole block.
title: Partial commitment
base: tiny/sigma_study
set:
  test.data.batch_size: 128
  data.limit: 256
  model.sampler.score_temperature: 0.8  # at which 4 steps do not overshoot
grid:
  commitment:
    8 tokens in 16 steps: {model.sampler.steps: 16}
    4 tokens in 8 steps: {model.sampler.steps: 8, model.sampler.commit: 4}
    2 tokens in 4 steps: {model.sampler.steps: 4, model.sampler.commit: 2}
figure: {kind: bars}
