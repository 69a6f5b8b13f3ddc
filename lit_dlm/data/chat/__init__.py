"""From a row to messages, and from messages to tokens."""
