"""The ledger, which is the one way into the log, and the folds that decide what is sent."""
