# DAPO teaches SmolVLM-256M to zoom in on the red ring, in order to read its digit. Run the recipe zoom-sft first.
# With environment=demo:BlankZoom the crops are blank, and it gains nothing.
method: dapo
model:
  name: runs/zoom-sft
  lora: {}
data:
  eval: 0.04
environment: demo:Zoom
rollout: {max_new_tokens: 6, max_turns: 2, samples_per_prompt: 4, refill: 0}
train:
  batch_size: 8
  learning_rate: 1e-4
  steps: 16
