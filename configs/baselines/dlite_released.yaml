# A second --config after a dlite.yaml: the network that DLite's authors released, which exports in their layout.
# The recipe stays the first config's. Theirs is in paper/dlite_qwen3_8b.yaml.
model:
  init_args:
    target_layers: dlite
    normalise_inputs: false
    mask_token_id: auto
    width: null
    vocabulary_size: null
    layer_config:
      rope_parameters: target
