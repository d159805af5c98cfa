# MODPO weighs the data's liking for long answers against the length reward. Run the sft recipe first.
# The whole front:
#   python -m engine.sweep modpo output_dir=runs/front --over loss.weights "[1,0]" "[1,0.06]" "[1,0.15]"
method: modpo
model:
  name: runs/sft
  lora: {}
data:
  train: demo:thorough
  eval: 0.25
loss:
  beta: 0.5
  weights: [1, 0.15]
rewards:
  - type: length
train:
  learning_rate: 3e-4
