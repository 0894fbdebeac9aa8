# A first model for short titles, in about a minute on a laptop. The defaults are better and take minutes.
hidden_size: 64
max_source_length: 100
max_steps: 240
learning_rate: 0.008
warmup_steps: 40
dropout: 0.1
word_dropout: 0.0
subword_dropout: 0.0
eval_every: 200
tune_search: false
