# GRPO lowers Whisper's word error rate. Its held-out rows are of speakers that it does not train on.
# A row is like {"audio": "7.wav", "sentence": "seven", "speaker": "s1"}.
method: grpo
model:
  name: openai/whisper-tiny
  processor: {language: en}
  lora: {}
data:
  train: speech.jsonl
  eval: 0.2
  group_by: speaker
rewards:
  - {type: wer, column: sentence, normalizer: english}
eval_rewards:
  - {type: wer, column: sentence, normalizer: english}
rollout: {max_new_tokens: 8}  # enough for a word or two; a sentence needs about 100
train:
  batch_size: 8
  learning_rate: 3e-4
  epochs: 2
