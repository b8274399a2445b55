"""Row operators: norms, softmax, rotary embedding and elementwise functions."""
