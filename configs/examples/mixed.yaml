# Three tasks on one encoder, and a table beside them. All the data is synthetic.
name: mixed
tasks:
  intent: {type: text, train: requests.csv, text: message, target: intent}
  entities: {type: tagging, train: requests.conll, inference: viterbi}
  relations: {type: dual, train: requests-heads.conll}
  sold: {type: classification, train: flats.csv, target: sold_quickly, weight: 0.5}
training: {temperature: 2}
