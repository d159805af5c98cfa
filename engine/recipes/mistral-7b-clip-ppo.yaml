# The settings of "If CLIP Could Talk" (Esfandiarpoor et al., 2024). Not run at this size; tested with tiny models.
# `classes` is your folder, with a subfolder of images for each class.
#
# As in the paper, end by sampling a description for each class and template, and asking a chat model about each:
#   forktune sample mistral-7b-clip-ppo descriptions.jsonl --include-cut model.name=runs/mistral-7b-clip-ppo
#     "rewards=[{type: judge, url: URL, name: MODEL,
#     prompt: 'Does {response} tell anything about what a {class} is like? Score 1 if it does, and 0 if not.'}]"
#
# Where it departs: the 25 templates and that question are our own.
method: ppo
model:
  name: mistralai/Mistral-7B-v0.1
  quantize: 8bit
  lora: {r: 16, alpha: 32, dropout: 0.05, target_modules: [q_proj, v_proj]}
data:
  train:
    classes: classes
    templates:
      - "What does a {class} look like?"
      - "Describe a {class}."
      - "How would I recognise a {class}?"
      - "Describe a photo of a {class}."
      - "What shape is a {class}?"
      - "What colours does a {class} have?"
      - "What sets a {class} apart from similar things?"
      - "Which details give a {class} away?"
      - "Write a caption for a picture of a {class}."
      - "How would you draw a {class}?"
      - "What do you notice first about a {class}?"
      - "Describe a {class} to someone who has never seen one."
      - "What are the parts of a {class}?"
      - "What does the outline of a {class} look like?"
      - "How big is a {class}?"
      - "What is the surface of a {class} like?"
      - "What does a {class} look like from the side?"
      - "What does a {class} look like from far away?"
      - "What does a typical {class} look like?"
      - "How can I tell that a picture shows a {class}?"
      - "List the visible features of a {class}."
      - "What is usually seen around a {class}?"
      - "Write the alt text for an image of a {class}."
      - "Say in one sentence how a {class} looks."
      - "What should I look for to find a {class}?"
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
