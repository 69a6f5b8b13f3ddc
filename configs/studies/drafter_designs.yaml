# DLite, Table 1: after its two stages DLite's τ is 2–4% above DSpark's on short tasks, and further above DFlash's.
# Design: each drafter as its authors released it, with the same depth, vocabulary, examples and steps. DLite's teacher
# takes half of its steps. The last arm differs from DLite in its history alone.
# For the paper: DLite is level with DSpark, or above it.
# Against it: DLite is more than 15% below. If history closes that gap, the lack of it is the cause.
title: DLite against DFlash and DSpark
base: tiny/dlite
seeds: [0, 1, 2]
set:
  trainer.max_steps: 800
  trainer.val_check_interval: 800
  test.data.batch_size: 128
  data.limit: 256
grid:
  drafter:
    DSpark: {config: baselines/dspark, model.target_layers: [0, 1, 2]}
    DFlash: {config: baselines/dflash, model.target_layers: [0, 1, 2]}
    DLite: &dlite
      config: baselines/dlite_released
      model.recipe: {class_path: Distillation, init_args: {teacher_loss: stable, start_from_teacher: false}}
    DLite with history: {<<: *dlite, model.history: all}
measures: [drafter/tau]
figure: {kind: bars}
