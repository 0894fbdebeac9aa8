"""Devices, precision, threads, random number generators, TorchScript and CUDA graphs. Independent of the model."""
