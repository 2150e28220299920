"""The methods that the paper compares with, one to a file."""
