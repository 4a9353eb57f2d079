"""open_clip's encoders. Nothing outside this folder runs that library."""
