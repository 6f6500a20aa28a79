"""What a user asks for: the typed spec, and the files and words that it is read from."""
