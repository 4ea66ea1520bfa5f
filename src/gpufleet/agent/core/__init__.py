"""What reading, trying and changing all rest on: files, processes, trust, the prefix and its records."""
