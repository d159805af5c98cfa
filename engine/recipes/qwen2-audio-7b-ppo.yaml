# PPO for Qwen2-Audio-7B on your own questions. Not run at this size; tested with a tiny model of the family.
method: ppo
model:
  name: Qwen/Qwen2-Audio-7B-Instruct
  dtype: bfloat16
  lora: {}
  train_projector: true
data:
  train: audio_questions.jsonl # prompt, audios, answer
  eval: 0.01
rewards:
  - {type: match, column: answer}
train:
  batch_size: 32
  learning_rate: 1.41e-5
  gradient_checkpointing: true
