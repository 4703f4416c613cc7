# It needs the pretrained extra, and downloads the encoder once. The requests are synthetic.
name: pretrained
tasks:
  intent: {type: text, train: requests.csv, text: message, target: intent}
  entities: {type: tagging, train: requests.conll, inference: viterbi}
model:
  encoder: {pretrained: sentence-transformers/all-MiniLM-L6-v2}
