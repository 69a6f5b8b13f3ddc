# Efficient-DLM, Table 5: each row keeps the changes of those above it.
title: The cumulative recipe
base: tiny/block_dlm_study
set:
  test.data.batch_size: 128
grid:
  recipe:
    bidirectional:
      {model.attention: Bidirectional, model.attention.canvas: 40, model.token_shift: true, model.masking: UniformMasking}
    and clean-prefix blocks: {model.token_shift: true, model.masking: UniformMasking}
    and no shift: {model.masking: UniformMasking}
    and tilted masks: {}
    and longer training: {trainer.max_steps: 500}
figure: {kind: bars}
