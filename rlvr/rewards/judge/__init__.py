"""A language model as a reward: behind an OpenAI-compatible URL, or served by the run itself."""
