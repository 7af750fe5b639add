"""A dataset's total budget: its file and arithmetic (book), where it lives (stores), and `Ledger`."""
