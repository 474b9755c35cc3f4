"""From hidden states to tokens and log-probabilities, on the device."""
