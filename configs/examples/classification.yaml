# The least that a config needs. flats.csv is synthetic.
name: flats-sold
tasks:
  sold:
    type: classification
    train: flats.csv
    target: sold_quickly
