"""Tables, CSV dialects, release files and the ledger."""
