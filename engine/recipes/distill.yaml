# On-policy distillation: SmolLM2-360M teaches SmolLM2-135M to answer sums, on the smaller model's own samples.
method: distill
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: demo:sums
  eval: 0.4
eval_rewards:
  - {type: match, column: answer}
rollout: {max_new_tokens: 16}
train:
  batch_size: 8
  learning_rate: 5e-4
  epochs: 2
