# Sigma, Fig. 13 and Table 16. The base is the well-trained Sigma: sigma_study.yaml gains nothing from more steps.
title: Solvers and grids
base: tiny/sigma
set:
  test.data.batch_size: 128
  data.limit: 256
  model.sampler.score_temperature: 1.0  # at which no solver overshoots
grid:
  model.sampler.grid: [gamma, learned]
  model.sampler.solver: [DDIM, DDPM, DPMSolver, DEIS]
  model.sampler.steps: [4, 16]
measures: [accuracy]
figure: {kind: bars, x: model.sampler.solver, panels: model.sampler.steps}
