# The settings of "If CLIP Could Talk" (Esfandiarpoor et al., 2024), with templates of our own.
# Not run at this size; tested with tiny models. `classes` is your folder, with a subfolder of pictures for each class.
method: ppo
model:
  name: mistralai/Mistral-7B-Instruct-v0.2
  quantize: 8bit
  lora: {r: 16, alpha: 32}
data:
  train:
    templates: ["What does a {class} look like?", "Describe a {class}.", "How would I recognise a {class}?"]
    classes: classes
rewards:
  - {type: clip, name: openai/clip-vit-base-patch32, images: classes, images_per_class: 256}
rollout: {max_new_tokens: 32}
kl: {coef: 0.2, target: 10}
ppo: {epochs: 4, minibatch_size: 8}
train:
  batch_size: 32
  steps: 1000
  learning_rate: 1.41e-5
  schedule: constant
