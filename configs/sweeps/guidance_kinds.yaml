# Sigma, Tables 9 to 13.
title: Kinds of guidance
base: tiny/sigma_study
set:
  test.data.batch_size: 128
  data.limit: 256
grid:
  kind:
    on embeddings: {}
    on logits: {model.sampler.guide_in: logits}
    against no self-conditioning: {model.sampler.guide_against: no_self_conditioning}
    on embeddings, logit temperature 0.5: {model.sampler.logit_temperature: 0.5}
  model.sampler.guidance: [1, 2, 4]
measures: [accuracy]
