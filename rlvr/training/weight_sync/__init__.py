"""The trainer's side of sending weights to vLLM. Nothing here imports vLLM, which a rank may lack."""
