# Efficient-DLM, Table 8. The tiny model is 96 wide.
title: LoRA against full training
base: tiny/block_dlm_study
set:
  test.data.batch_size: 128
grid:
  update:
    rank 1: {model.lora.rank: 1}
    rank 4: {model.lora.rank: 4}
    full: {}
measures: [accuracy, tpf, val/bound]
figure: {kind: bars}
