# The settings of mDPO (Wang et al., 2024) for LLaVA-1.5-7B. Not run at this size; tested with a tiny model of the family.
# It trains on the authors' file and images, from fwnlp/mDPO-preference-data.
#
# It is judged as the paper's Object HalBench is, by the objects that its descriptions make up and cover. Write
# objects.jsonl from COCO's annotations. A row has `images`, `objects` and a `prompt`.
#
# Where it departs: the policy and the reference see the same crop; the authors published their settings only for
# Bunny-3B; objects are found by the words below, and not by a chat model; and MMHalBench and AMBER are not run.
method: mdpo
model:
  name: llava-hf/llava-1.5-7b-hf
  dtype: bfloat16
  lora: {r: 64, alpha: 128}
  # The file's prompts have LLaVA's format in them already. Any other prompt is given it, as the saved model's will be.
  chat_template: >-
    {{ bos_token }}{% for message in messages %}{% set text %}{% for part in message.content %}{{ part.text
    if part.type == 'text' else '<image>' }}{% endfor %}{% endset %}{% if message.role == 'assistant' %} {{ text + eos_token
    }}{% elif message.role == 'system' %}{{ text }} {% elif text.rstrip().endswith('ASSISTANT:') %}{{ text
    }}{% else %}USER: {{ text }} ASSISTANT:{% endif %}{% endfor %}
data:
  train: vlfeedback_llava_10k.json # img_path, prompt, chosen, rejected; set data.media_root if the pictures are elsewhere
  eval: objects.jsonl
  max_length: 2048
loss:
  beta: 0.1
train:
  batch_size: 32
  epochs: 3
  learning_rate: 1e-5
  warmup_steps: 0.1
  weight_decay: 0.05
  adam_betas: [0.9, 0.98]
  gradient_checkpointing: true
  eval_max_new_tokens: 256
eval_rewards:
  - type: hallucination
    column: objects
    vocabulary: &coco {
      person: [man, woman, people, men, women, child, children, boy, girl, player], bicycle: [bike],
      car: [taxi, van], motorcycle: [motorbike, scooter], airplane: [plane, jet], bus: [], train: [], truck: [],
      boat: [ship], traffic light: [], fire hydrant: [hydrant], stop sign: [], parking meter: [], bench: [],
      bird: [], cat: [kitten], dog: [puppy], horse: [], sheep: [lamb], cow: [cattle], elephant: [], bear: [],
      zebra: [], giraffe: [], backpack: [], umbrella: [], handbag: [purse], tie: [], suitcase: [luggage],
      frisbee: [], skis: [ski], snowboard: [], sports ball: [ball], kite: [], baseball bat: [], baseball glove: [],
      skateboard: [], surfboard: [], tennis racket: [racket], bottle: [], wine glass: [], cup: [mug], fork: [],
      knife: [knives], spoon: [], bowl: [], banana: [], apple: [], sandwich: [], orange: [], broccoli: [],
      carrot: [], hot dog: [], pizza: [], donut: [doughnut], cake: [], chair: [], couch: [sofa], potted plant: [],
      bed: [], dining table: [table], toilet: [], tv: [television], laptop: [], mouse: [], remote: [], keyboard: [],
      cell phone: [phone], microwave: [], oven: [stove], toaster: [], sink: [], refrigerator: [fridge], book: [],
      clock: [], vase: [], scissors: [], teddy bear: [], hair drier: [hair dryer], toothbrush: [],
    }
  - {type: coverage, column: objects, vocabulary: *coco}
