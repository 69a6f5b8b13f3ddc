# Sigma, Fig. 4.
title: Guidance and score temperature
base: tiny/sigma_study
set:
  test.data.batch_size: 128
  data.limit: 256
grid:
  model.sampler.score_temperature: [1.0, 0.6, 0.3]
  model.sampler.guidance: [1, 2, 4]
measures: [accuracy]
figure: {kind: heatmap}
