# DAPO teaches SmolVLM-256M to zoom in on the red ring, in order to read its digit. Run the recipe zoom-sft first.
# With environment=demo:BlankZoom the crops are blank, and it gains nothing.
method: dapo
model:
  name: runs/zoom-sft
  lora: {}
  train_projector: true
data:
  eval: 0.03
  shuffle: false # so that each batch has the red ring about as often on each side
environment: demo:Zoom
rollout: {max_new_tokens: 6, max_turns: 2, refill: 0}
train:
  batch_size: 4
  learning_rate: 1e-4
  schedule: constant
  steps: 12
