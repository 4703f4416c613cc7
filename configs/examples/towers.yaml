# A two-tower recommender, from towers.py beside this file. views.csv is synthetic.
name: towers
tasks:
  watched:
    type: torch
    module: towers:TwoTowers
    options: {viewers: 100, films: 200}
    train: views.csv
