# A second --config after a dlite.yaml: DSpark as DeepSeek released it, which vLLM, SGLang and llama.cpp serve.
model:
  init_args:
    history: all
    composition: none
    target_layers: dflash
    feature_count: 5
    normalise_inputs: false
    mask_token_id: auto
    anchor_predicts: true
    width: null
    vocabulary_size: null
    layer_config:
      rope_parameters: target
    head:
      class_path: MarkovHead
      init_args:
        rank: 256
        confidence: hidden_and_token
    recipe:
      class_path: SingleStage
      init_args:
        loss: dspark
