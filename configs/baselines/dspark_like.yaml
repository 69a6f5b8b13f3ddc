# A second --config after a dlite.yaml: the DFlash-like drafter with a logit bias from the previous token.
model:
  init_args:
    history: all
    composition: none
    target_layers: even
    normalise_inputs: true
    mask_token_id: null
    layer_config: null
    head:
      class_path: MarkovHead
    recipe:
      class_path: SingleStage
