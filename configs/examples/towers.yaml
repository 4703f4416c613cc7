# A two-tower recommender, from towers.py beside this file. views.csv is synthetic.
name: towers
tasks:
  watched:
    type: torch
    module: towers:TwoTowers
    train: views.csv
