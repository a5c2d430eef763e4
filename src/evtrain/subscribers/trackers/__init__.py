"""CSV, MLflow and Weights & Biases. A library is imported only when its tracker is made."""
