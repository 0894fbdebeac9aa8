"""One optimizer step on a single process, under DDP or under DeepSpeed ZeRO."""
