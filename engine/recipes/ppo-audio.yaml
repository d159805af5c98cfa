# PPO teaches a small audio model to name four sounds, from right-or-wrong rewards. Run the audio-sft recipe first.
method: ppo
model:
  name: runs/audio-sft
  train_language_model: false
  train_projector: true
data:
  train: demo:sounds
  eval: 0.25
rewards:
  - {type: match, column: chosen}
rollout: {max_new_tokens: 3, samples_per_prompt: 4}
kl: {coef: 0.01, target: null}
ppo: {epochs: 1, minibatch_size: 32}
train:
  learning_rate: 1e-3
  steps: 10
