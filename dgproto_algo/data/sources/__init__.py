"""Where images come from: folders, archives, downloads, generators and Python objects."""
