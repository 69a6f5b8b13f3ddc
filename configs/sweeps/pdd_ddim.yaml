# Sigma, Table 8. For other models: --base tiny/sigma=TEACHER --base tiny/pdd=STUDENT
title: PDD against DDIM
base: tiny/sigma
set:
  test.data.batch_size: 128
grid:
  sampler:  # with score temperatures at which the steps do not overshoot
    DDIM-16: {model.sampler.steps: 16}
    DDIM-4: {model.sampler.steps: 4, model.sampler.score_temperature: 0.8}
    DDIM-2: {model.sampler.steps: 2, model.sampler.score_temperature: 1.0}
    PDD-2: {base: tiny/pdd}
figure: {kind: bars}
