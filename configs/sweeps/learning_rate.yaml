# Efficient-DLM, Table 7.
title: The learning rate of the conversion
base: tiny/block_dlm_study
set:
  test.data.batch_size: 128
grid:
  model.optimizer.learning_rate: [2.0e-4, 6.0e-4, 2.0e-3, 6.0e-3, 2.0e-2]
measures: [accuracy, tpf, val/bound]
