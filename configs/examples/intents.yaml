# DistilBERT as a classifier, from intents.py beside this file. It needs the pretrained extra, and downloads the model
# once. requests.csv is synthetic.
name: intents
tasks:
  intent:
    type: torch
    module: intents:Intents
    options: {base: distilbert/distilbert-base-uncased}
    train: requests.csv
    dev_fraction: 0.25
training: {max_epochs: 5, batch_size: 4}
