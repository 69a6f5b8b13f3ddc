# Sigma, Fig. 16.
title: One sample against many
base: tiny/sigma_study
set:
  test.data.batch_size: 128
  data.samples: 8
  data.limit: 64
grid:
  sampler:
    Sigma, τ = 0.4: {}
    Sigma, τ = 1: {model.sampler.score_temperature: 1.0}
    BlockDLM, temperature 0.4: {base: tiny/block_dlm_study, model.sampler.temperature: 0.4}
    BlockDLM, temperature 1: {base: tiny/block_dlm_study, model.sampler.temperature: 1.0}
measures: [pass@1, pass@2, pass@4, pass@8, repeated]
figure: {kind: profile, y: pass@}
