# DLite, Fig. 5(b): a window of history adds almost nothing to τ.
# Design: drafters for SmolLM2 that differ only in their window, with the same head and steps. A question with its answer
# has about 220 tokens. The answers to train on are made as the top of configs/small/dlite.yaml says.
# For the paper: history adds under 5%.
# Against it: history adds over 15%, which would hold only for this little data.
title: A window of history, on SmolLM2
base: small/dlite
seeds: [0, 1]
set:
  trainer.max_epochs: 4
  trainer.val_check_interval: 750
  model.sampler.adaptive: false
  model.sampler.max_new_tokens: 64
  test.data.batch_size: 16
  data.limit: 64
grid:
  model.history: [0, 128, all]
measures: [drafter/tau]
figure: {kind: bars}
