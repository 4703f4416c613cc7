# A label for each token, with a CRF. The requests are synthetic.
name: entities
tasks:
  entities: {type: tagging, train: requests.conll, inference: viterbi}
