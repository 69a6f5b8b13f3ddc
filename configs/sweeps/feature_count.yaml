# DLite, Table 5. The tiny target has 3 layers.
title: The target's layers that the drafter reads
base: tiny/dlite
set:
  test.data.batch_size: 128
grid:
  model.feature_count: [1, 2, 3]
measures: [drafter/tau, tpf]
figure: {kind: bars}
