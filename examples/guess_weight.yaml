title: The weight of the second head
base: examples/two_ahead.yaml
grid:
  model.guess_weight: [0.1, 1.0]
