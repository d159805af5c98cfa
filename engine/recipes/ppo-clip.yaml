# PPO teaches SmolLM2-135M, which sees no images, to describe each class in the words that SigLIP matches to them.
method: ppo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}
data:
  train:
    templates: ["What does a {class} look like?", "Describe a {class}.", "How would I recognise a {class}?"]
    classes: demo:shapes
  eval:
    templates: ["Tell me about the look of a {class}."]
    classes: demo:shapes
rewards:
  - {type: clip, name: google/siglip-base-patch16-224, images: demo:shapes}
rollout: {max_new_tokens: 12, samples_per_prompt: 4}
kl: {coef: 0.1, target: 10}
ppo: {epochs: 1}
train:
  batch_size: 4
  learning_rate: 5e-4
  steps: 16
