# What `demo` trains, and the settings under which it tests each run. A run starts once the run that it needs has ended.
test:
  data.limit: 256
  data.batch_size: 1
  trainer.accelerator: cpu
  perplexity: false
runs:
  - config: tiny/autoregressive
    settings:
      greedy: {}
  - config: tiny/sigma  # early, because it takes longest and PDD waits for it
    settings:
      DDIM, 16 steps: {}
      DDIM, 4 steps: {model.sampler.steps: 4, model.sampler.score_temperature: 0.8}
      self-speculation, one_pass: {model.sampler: SpeculativeSampler, model.sampler.one_pass: true}
  - config: tiny/pdd_cold
    settings:
      2 steps: {}
  - config: tiny/block_dlm_joint
    settings:
      self-speculation, one_pass: {model.sampler: SelfSpeculativeSampler, model.sampler.one_pass: true}
  - config: tiny/block_dlm
    settings:
      threshold 0.9: {model.sampler.threshold: 0.9}
      threshold 0: {model.sampler.threshold: 0}
  - config: tiny/dlite
    settings:
      7 drafts: {}
      tree of 31, prompt match: {model.sampler.tree: 31, model.sampler.prompt_match: 1}
