# `make demo`: about a minute on the synthetic reviews.
max_steps: 500
eval_every: 250
dropout: 0.1
word_dropout: 0.0
subword_dropout: 0.0
