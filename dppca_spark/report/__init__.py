"""A release for people: the text summary, plots and the HTML page."""
