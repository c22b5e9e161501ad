"""What training and the workers share of transformers and bitsandbytes."""
