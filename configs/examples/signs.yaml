# A CNN with augmentation, from signs.py beside this file. The photos are drawn by a program.
name: signs
tasks:
  sign:
    type: torch
    module: signs:Signs
    options: {classes: [bar, ring, square], width: 32}
    train: photos/*/*.png
    dev_fraction: 0.25
training: {max_epochs: 20, patience: 10, batch_size: 8, optimizer: {lr: 0.003}}
