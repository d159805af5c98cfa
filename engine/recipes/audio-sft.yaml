# A short SFT start for ppo-audio. First run: python -m engine.assemble whisper-smollm2
method: sft
model:
  name: ./whisper-smollm2
  train_language_model: false
  train_projector: true
data:
  train: demo:sounds
  eval: 0.25
train:
  learning_rate: 1e-3
  schedule: constant
  steps: 12
