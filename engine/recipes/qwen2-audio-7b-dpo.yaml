# DPO for Qwen2-Audio-7B on your own pairs. Not run at this size; tested with a tiny model of the family.
model:
  name: Qwen/Qwen2-Audio-7B-Instruct
  dtype: bfloat16
  lora: {}
  train_projector: true
data:
  train: audio_pairs.jsonl # prompt, audios, chosen, rejected
  eval: 0.01
train:
  batch_size: 64
  gradient_checkpointing: true
