# A thirteenth of the training of dlite.yaml: enough for the sweeps that compare drafters with and without history.
model:
  class_path: lit_dlm.DLiteDrafter
  init_args:
    target: configs/tiny/autoregressive.yaml
    feature_count: 3
    layers: 2
    head:
      rank: 96
    vocabulary_size: 80
    anchors: 8
    recipe:
      class_path: SingleStage
    optimizer:
      learning_rate: 4.0e-3
      weight_decay: 0.1
    sampler:
      max_new_tokens: 64
data:
  train: builtin:word_problems:train
  val: builtin:word_problems:val
  test: builtin:word_problems:test
  batch_size: 8
trainer:
  accelerator: cpu
  max_steps: 400
