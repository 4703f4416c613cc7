# One label for each text. The requests are synthetic.
name: intents
tasks:
  intent: {type: text, train: requests.csv, text: message, target: intent}
