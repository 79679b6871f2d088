"""Chat templates in both directions: conversations to tokens and a loss mask, and replies back to messages."""
