# Sigma, Table 16: at 16 steps, with the steering that suits DDIM, DPM++ and DEIS fall from 78.1 to 33.2 and 49.0.
# Design: one model, and only the solver varies. A score temperature of 0.4 extrapolates as the paper's steering does,
# and 1 is the control that does not.
# For the paper: DPM++ and DEIS lose to DDIM at 0.4, and not at 1.
# Against it: they do not lose at 0.4.
title: Solvers with and without extrapolation
base: tiny/sigma
set:
  test.data.batch_size: 128
grid:
  model.sampler.solver: [DDIM, DPMSolver, DEIS]
  model.sampler.score_temperature: [1.0, 0.4]
measures: [accuracy]
figure: {kind: bars}
