"""The Flax decoder, and its way in from and out to Hugging Face's format."""
