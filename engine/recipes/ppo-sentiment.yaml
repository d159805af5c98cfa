# PPO teaches distilgpt2 to continue reviews positively, as judged by a sentiment classifier.
method: ppo
model:
  name: distilbert/distilgpt2
  lora: {}
data:
  train: demo:reviews
  eval: 0.2
rewards:
  - {type: classifier, name: distilbert/distilbert-base-uncased-finetuned-sst-2-english, target: positive}
rollout: {max_new_tokens: 12, samples_per_prompt: 4}
kl: {coef: 0.1}
ppo: {epochs: 1, minibatch_size: 16}
train:
  learning_rate: 1e-3
  steps: 16
