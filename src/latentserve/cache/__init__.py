"""Internal. What layers store, who holds which page or slot, and the tensors behind them."""
