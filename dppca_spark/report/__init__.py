"""A release for people to read: its sentences (words), as text (summary), as plots, and as one HTML page."""
