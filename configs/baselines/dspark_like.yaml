# A second --config after a dlite.yaml: the DFlash-like drafter with a logit bias from the previous token.
model:
  init_args:
    history: all
    composition: none
    head:
      class_path: MarkovHead
    recipe:
      class_path: SingleStage
