"""Jobs, and how they find and outlast each other."""
