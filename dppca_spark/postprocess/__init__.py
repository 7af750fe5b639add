"""What is computed from released values alone, at no cost in budget."""
