# A second --config after a dlite.yaml: DFlash as z-lab released it, which vLLM, SGLang and llama.cpp serve.
model:
  init_args:
    history: all
    composition: none
    target_layers: dflash
    feature_count: 5
    normalise_inputs: false
    mask_token_id: auto
    width: null
    vocabulary_size: null
    layer_config:
      rope_parameters: target
    head:
      class_path: ParallelHead
    recipe:
      class_path: SingleStage
