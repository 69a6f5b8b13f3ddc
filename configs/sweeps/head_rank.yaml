# DLite, Table 5.
title: The rank of the sequential head
base: tiny/dlite
set:
  test.data.batch_size: 128
grid:
  model.head.rank: [16, 96, 256]
measures: [drafter/tau, tpf]
figure: {kind: bars}
