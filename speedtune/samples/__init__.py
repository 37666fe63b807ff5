"""What a sample holds, and how it is stored and batched."""
