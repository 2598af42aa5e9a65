"""The work that History does with no request to prompt it."""
