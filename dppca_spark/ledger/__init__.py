"""A dataset's total budget: the file (book), its arithmetic (spending), where it lives (stores), and `Ledger`."""
