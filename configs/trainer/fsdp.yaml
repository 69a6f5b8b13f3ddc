# Add to any config: python main.py fit --config … --config configs/trainer/fsdp.yaml --trainer.devices 8
trainer:
  strategy:
    class_path: lit_dlm.FSDP
    init_args:
      shard_size: null  # the devices of one node; further nodes hold copies
