"""`export`: a run's weights as one safetensors file, or as a folder in Hugging Face's format."""
