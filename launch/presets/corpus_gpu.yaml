# Half a million short texts or more, on GPUs. A starting point: it has not been tuned.
hidden_size: 512
embedding_size: 256
vocab_size: 16000
dropout: 0.2
batch_size: 512
learning_rate: 0.002
warmup_steps: 500
epochs: 8
