# A second --config after a dlite.yaml: all the history, no slots, and the target's frozen head.
model:
  init_args:
    history: all
    composition: none
    head:
      class_path: ParallelHead
    recipe:
      class_path: SingleStage
