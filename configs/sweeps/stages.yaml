# DLite, Fig. 5(a). Both train the drafter itself for the same steps, and the teacher has as many again.
title: One stage or two
base: tiny/dlite
set:
  test.data.batch_size: 128
grid:
  recipe:
    stable loss alone: {model.recipe: SingleStage, model.recipe.loss: stable}
    teacher first: {model.recipe: Distillation, trainer.max_steps: 3600}
measures: [drafter/tau, tpf]
figure: {kind: bars}
