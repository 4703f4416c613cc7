# A label for each token, given its head, with POS tags and distances as inputs. The requests are synthetic.
name: relations
tasks:
  relations: {type: dual, train: requests-heads.conll}
model:
  encoder: {pos_size: 16, distance_size: 16}
