"""What ckptd.transformers and ckptd.accelerate are made of."""
