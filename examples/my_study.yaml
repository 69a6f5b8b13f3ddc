# Question: in a short conversion, does the token shift help?
# Refuted if the decode-order loss does not fall.
title: The token shift after 100 steps
base: tiny/block_dlm_study
seeds: [0, 1, 2]
set:
  trainer.max_steps: 100
  data.limit: 128
  test.data.batch_size: 128
grid:
  model.token_shift: [false, true]
measures: [decode_order_loss, accuracy]
