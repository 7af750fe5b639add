"""The trusted core: it forms people, sums bounded terms exactly, adds the noise and writes the promise."""
