# DLite, Table 4. For speeds, run one job on a quiet machine.
title: Throughput against concurrency
base: tiny/dlite_study
set:
  data.limit: 128
grid:
  decoding:
    target alone: {model.sampler: lit_dlm.Sampler}
    DLite: {}
    DSpark-like: {config: baselines/dspark_like}
  test.data.batch_size: [1, 4, 16, 64]
measures: [tokens_per_second, drafter/tau]
