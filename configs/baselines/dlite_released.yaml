# A second --config after a dlite.yaml: DLite as its authors released it, which exports in their layout.
model:
  init_args:
    target_layers: dlite
    normalise_inputs: false
    mask_token_id: auto
    width: null
    vocabulary_size: null
    layer_config:
      rope_parameters: target
