# distilgpt2 with LoRA, from lora.py beside this file. It needs the pretrained extra, and downloads the model once.
# stories.txt is synthetic.
name: lora
tasks:
  next:
    type: torch
    module: lora:Lora
    options: {base: distilbert/distilgpt2, rank: 8}
    train: stories.txt
training: {max_epochs: 2, batch_size: 16, optimizer: {lr: 0.005}}
