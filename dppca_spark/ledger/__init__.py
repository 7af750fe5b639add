"""A dataset's total budget, the charges against it, and the stores that keep them."""
