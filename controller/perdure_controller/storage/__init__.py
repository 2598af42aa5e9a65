"""How runs are stored: the key layout, value encodings, signatures, the archive, and reading runs back."""
