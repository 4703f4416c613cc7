# A character GPT, from gpt.py beside this file. stories.txt is synthetic.
name: gpt
tasks:
  next:
    type: torch
    module: gpt:Gpt
    options: {layers: 4, width: 128, context: 64}
    train: stories.txt
training: {optimizer: {lr: 0.002}}
