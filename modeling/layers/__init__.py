"""The model's parameters and equations. Layers call `ops`, and have no device, dtype, export or int8 branch."""
