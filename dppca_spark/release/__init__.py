"""The release file, and all that follows from it at no further cost."""
