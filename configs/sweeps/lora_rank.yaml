# Efficient-DLM, Table 8. The tiny model is 96 wide.
title: LoRA against full training
base: tiny/block_dlm_study
set:
  test.data.batch_size: 128
grid:
  update:
    rank 4: {model.lora.rank: 4}
    rank 16: {model.lora.rank: 16}
    rank 64: {model.lora.rank: 64}
    full: {}
measures: [accuracy, tpf, val/bound]
figure: {kind: bars}
