"""Model folders, as the Hugging Face libraries read and write them."""
