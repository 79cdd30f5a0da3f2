"""From a user's files to examples: formats, columns, chats, and what is held out."""
