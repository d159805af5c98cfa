method: ppo
output_dir: ppo
seed: 0
model:
  name: ./model
  reference: null
  dtype: auto
  quantize: null
  lora:
    r: 2
    alpha: 32
    dropout: 0.0
    target_modules: all-linear
    experts: false
    encoder: false
    tokens: []
  train_language_model: true
  train_encoder: false
  train_projector: false
  chat_template: null
  chat_template_kwargs: {}
  processor: {}
  revision: null
  trust_remote_code: false
data:
  train: prompts.jsonl
  eval: null
  columns: {}
  media_root: null
  max_length: null
  on_bad_row: error
  shuffle: true
loss:
  name: clipped
rewards:
- scale: 1.0
  label: null
  type: python
  function: reward.py:score
  cache: false
eval_rewards: []
rollout:
  max_new_tokens: 6
  temperature: 1.0
  samples_per_prompt: 1
  stop: []
  mask_truncated: false
  server: null
  max_sampler_gap: 0.15
  compile: false
kl:
  coef: 0.0
  target: 6.0
  horizon: 10000
  estimator: kl
ppo:
  epochs: 4
  minibatch_size: 8
  clip: 0.2
  clip_high: null
  average: tokens
  value_clip: 0.2
  value_coef: 0.1
  gamma: 1.0
  lam: 0.95
  stop_kl: null
  scale_scores: false
  center_scores: false
  clip_scores: null
  whiten_rewards: false
train:
  batch_size: 2
  micro_batch_tokens: auto
  epochs: 1
  steps: 4
  optimizer: adamw
  adam_betas:
  - 0.9
  - 0.999
  learning_rate: 0.001
  schedule: cosine
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  gradient_checkpointing: false
  compile: false
  layout: auto
  shard: false
  save_every: auto
  keep_checkpoints: 2
  eval_every: null
  keep_best: null
  patience: null
  eval_max_new_tokens: null
  eval_temperature: null
  encoder_cache_gb: 10.0
  log_with: []
