# DPO teaches a small audio model to name four sounds. First run: python -m engine.assemble whisper-smollm2
model:
  name: ./whisper-smollm2
  lora: {}
  train_projector: true
data:
  train: demo:sounds
  eval: 0.25
loss:
  sft_weight: 1.0
train:
  learning_rate: 1e-3
