# Sigma, Table 8. For other models: --base tiny/sigma_study=TEACHER --base tiny/pdd_study=STUDENT
title: PDD against DDIM
base: tiny/sigma_study
set:
  test.data.batch_size: 128
  data.limit: 256
grid:
  sampler:
    DDIM-16: {model.sampler.steps: 16}
    DDIM-8: {model.sampler.steps: 8, model.sampler.score_temperature: 0.5}  # or they would overshoot
    DDIM-4: {model.sampler.steps: 4, model.sampler.score_temperature: 0.8}
    PDD-4: {base: tiny/pdd_study}
figure: {kind: bars}
