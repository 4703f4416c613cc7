# The network comes from flat_nets.py, beside this file. flats.csv is synthetic.
name: own-network
tasks:
  price: {type: regression, train: flats.csv, target: price, loss: "flat_nets:huber"}
model: {factory: "flat_nets:build"}
