"""PyTorch modules and exported programs → Model."""
