"""Programs for those who work on firesteel. None is installed with it."""
