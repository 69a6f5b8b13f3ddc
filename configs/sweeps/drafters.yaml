# DLite, Table 1. The baselines are settings of our drafter, and not their authors' code.
title: DLite against drafters with history
base: tiny/dlite_study
set:
  test.data.batch_size: 128
grid:
  drafter:
    DFlash-like: {config: baselines/dflash_like}
    DSpark-like: {config: baselines/dspark_like}
    DLite: {}
measures: [drafter/tau, tpf]
figure: {kind: bars}
