# Efficient-DLM, Fig. 11. For speeds, run one job on a quiet machine.
title: Throughput against batch size
base: tiny/block_dlm_study
set:
  data.limit: 128
grid:
  method:
    autoregressive: {base: tiny/autoregressive}
    BlockDLM: {model.sampler.threshold: 0.5}
  test.data.batch_size: [1, 4, 16, 64]
measures: [tokens_per_second, accuracy, tpf]
