"""What a request asks for beyond a sampler: tools, a grammar, penalties and log-probabilities."""
