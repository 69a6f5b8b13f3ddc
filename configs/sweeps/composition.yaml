# DLite, Table 5.
title: Layers as one feature or as a sequence
base: tiny/dlite
set:
  test.data.batch_size: 128
grid:
  model.composition: [feature, sequence]
measures: [drafter/tau, tpf]
figure: {kind: bars}
