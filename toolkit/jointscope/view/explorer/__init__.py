"""The explorer. Python folds and words a run, and the code in web/ lays out and draws what is visible."""
