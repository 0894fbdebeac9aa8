# The model size for comparisons with other toolkits. eole has no pointer; winsum's stays enabled.
hidden_size: 300
embedding_size: 128
vocab_size: 8000
tie_embeddings: false
max_source_length: 200
batch_size: 64
dropout: 0.3
pointer: true
label_smoothing: 0.0
word_dropout: 0.0  # word and subword dropout would change the sequence lengths
subword_dropout: 0.0
