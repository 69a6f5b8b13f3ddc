# DLite, Fig. 5(b). A tiny problem with its answer has about 45 tokens.
title: A window of history for the drafter
base: tiny/dlite_study
seeds: [0, 1, 2]
set:
  test.data.batch_size: 128
grid:
  model.history: [0, 8, 64]
measures: [drafter/tau, tpf]
figure: {kind: bars}
