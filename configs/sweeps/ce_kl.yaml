# DLite, Fig. 4(b).
title: Cross-entropy or KL against the target
base: tiny/dlite
set:
  test.data.batch_size: 128
  model.recipe: SingleStage
grid:
  model.recipe.loss: [ce, kl]
measures: [drafter/tau, tpf]
figure: {kind: bars}
