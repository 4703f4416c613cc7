# A forecast from overlapping windows, from demand.py beside this file. demand.csv is synthetic.
name: demand
tasks:
  load:
    type: torch
    module: demand:Demand
    train: demand.csv
training: {optimizer: {lr: 0.02}}
