# Most sections, set by hand. flats.csv is synthetic.
name: flats-price
seed: 1
tasks:
  price:
    type: regression
    train: flats.csv
    target: price
    ignore: [sold_quickly]
    categorical: [postcode]
    dev_fraction: 0.2
model: {hidden: [128, 64], activation: gelu, dropout: 0.1}
training:
  max_epochs: 30
  batch_size: 16
  optimizer: {name: adamw, lr: 0.002}
  schedule: {name: cosine, warmup_epochs: 1}
parallel: {replicas: 4, partitions: 2, sync: diloco, outer_lr: 1.0, outer_momentum: 0.5}
compute: {workers: 2}
