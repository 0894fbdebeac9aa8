"""The model directory: stored schemas, weights, format migrations and the Hugging Face Hub."""
