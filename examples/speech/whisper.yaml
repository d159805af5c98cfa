method: sft
model:
  name: openai/whisper-tiny
  processor: {language: en}
  lora: {}
data:
  train: speech.jsonl
  eval: 0.3
  group_by: speaker # so the held-out clips are of other speakers
eval_rewards:
  - {type: wer, column: sentence, normalizer: english} # which makes one word of "7" and "seven"
train:
  batch_size: 4
  learning_rate: 1e-3
  epochs: 2
  eval_max_new_tokens: 8
