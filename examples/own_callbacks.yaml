trainer:
  callbacks:
    - class_path: own_callbacks.Stutter
    - class_path: own_callbacks.AlternatingBlockSize
      init_args:
        period: 2
