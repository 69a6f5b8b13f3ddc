# A second --config after a dlite.yaml: all the history, no slots, and the target's frozen head.
model:
  init_args:
    history: all
    composition: none
    target_layers: even
    normalise_inputs: true
    mask_token_id: null
    layer_config: null
    head:
      class_path: ParallelHead
    recipe:
      class_path: SingleStage
