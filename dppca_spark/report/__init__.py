"""A release in words, in plots and as a page."""
