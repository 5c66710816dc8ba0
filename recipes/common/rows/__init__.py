"""What a record means, whichever file or data set it came from."""
