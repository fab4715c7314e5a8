"""What each kind of output folder says about itself, and how folders are claimed and replaced."""
