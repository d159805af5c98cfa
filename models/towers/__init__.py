"""Running a frozen vision or audio tower once for each image or audio clip."""
