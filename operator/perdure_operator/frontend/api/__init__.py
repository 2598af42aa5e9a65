"""The handlers of Frontend's calls, one module for each subject."""
