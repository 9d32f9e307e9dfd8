"""Holds everything that is peculiar to Hugging Face's Text Generation Inference, 2.0 to 3.3."""
