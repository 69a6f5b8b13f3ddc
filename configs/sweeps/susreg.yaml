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
  model.sampler.steps: [4, 8, 16]
measures: [accuracy, val/bound, val/effective_dimension]
