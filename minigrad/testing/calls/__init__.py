"""From what the user hands in to a `Subject`: which arrays vary, what they are called, and what is left out."""
