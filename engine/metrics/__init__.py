"""What each metric means, how it changed beside the noise, and the verdict. Nothing here imports torch."""
