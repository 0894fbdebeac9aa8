# Articles with summaries of a few sentences. A starting point: it has not been tuned on news.
hidden_size: 256
embedding_size: 256
vocab_size: 16000
max_source_length: 800
max_summary_length: 128
half_width: 10
coverage: 1.0
dropout: 0.2
word_dropout: 0.0
batch_tokens: 32000
learning_rate: 0.002
warmup_steps: 500
