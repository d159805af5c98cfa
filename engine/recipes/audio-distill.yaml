# A text teacher reads each clip's transcript, and judges the audio model's answers to what it hears. The data has no answers.
# First run: forktune assemble whisper-smollm2
# A row is like {"prompt": "plus 1 equals what?", "audios": ["7.wav"], "transcript": "7"}.
method: distill
model:
  name: ./whisper-smollm2
  lora: {}
teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  prompt: "{transcript} {prompt}"
  media: false
data:
  train: spoken-questions.jsonl
# A new projector gives answers that ramble. It learns to listen only if they are kept near the teacher's: see docs/distillation.md.
loss: {name: forward_kl}
rollout: {max_new_tokens: 12, temperature: 0.5}
train:
  batch_size: 8
  learning_rate: 2e-4
  epochs: 2
